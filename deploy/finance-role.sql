-- A role that can read the ledger and change nothing.
--
-- Run it in the ledger's database, as the user that the settler connects as,
-- once the settler has started for the first time. That user needs CREATEROLE,
-- unless an administrator has already created the role. Running it again is harmless.
--
--   psql "$DATABASE_URL" -v ON_ERROR_STOP=1 -f deploy/finance-role.sql
--
-- Then give each person or tool a login of their own:
--
--   CREATE ROLE analyst LOGIN PASSWORD '...' IN ROLE sandmeter_finance;

DO $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_roles WHERE rolname = 'sandmeter_finance') THEN
        CREATE ROLE sandmeter_finance NOLOGIN;
    END IF;
    EXECUTE format('GRANT CONNECT ON DATABASE %I TO sandmeter_finance', current_database());
END
$$;

GRANT USAGE ON SCHEMA ledger TO sandmeter_finance;

-- The tables too: settler report, web, archive and replay --check read them.
GRANT SELECT ON ALL TABLES IN SCHEMA ledger TO sandmeter_finance;
ALTER DEFAULT PRIVILEGES IN SCHEMA ledger GRANT SELECT ON TABLES TO sandmeter_finance;
