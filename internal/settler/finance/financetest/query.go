package financetest

import "github.com/jackc/pgx/v5"

// Query gives the one text that a query selects, as the analyst.
func (o *Office) Query(sql string) (answer string) {
	o.t.Helper()
	conn, err := pgx.Connect(o.t.Context(), o.AnalystURL)
	o.must(err)
	defer func() { o.must(conn.Close(o.t.Context())) }()
	o.must(conn.QueryRow(o.t.Context(), sql).Scan(&answer))
	return answer
}
