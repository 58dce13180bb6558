-- The tables behind the views. They have no foreign keys and no row triggers,
-- which would each cost more than the COPY that fills them. Identifiers compare
-- bytewise, so their indexes are fast and survive a change of locale data.

CREATE SCHEMA IF NOT EXISTS ledger;

CREATE TABLE ledger.stream_position (
    only_row          boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    stream_seq        bigint NOT NULL DEFAULT 0,
    -- When the message at stream_seq was stored, in Unix nanoseconds. Sequences are
    -- reused by a recreated or restored stream; this pair is not. 0 before any message.
    stored_ns         bigint NOT NULL DEFAULT 0,
    settled_through   timestamptz,
    -- Rows booked up to here may have come from a stream that has since been replaced.
    inherited_through timestamptz
);
INSERT INTO ledger.stream_position DEFAULT VALUES;
COMMENT ON TABLE ledger.stream_position IS 'Internal; read ledger.status.';

-- An adjustment is filed under an empty provider, its own ID and seq 0.
CREATE TABLE ledger.settled_events (
    seq       bigint NOT NULL,
    booked_at timestamptz NOT NULL,
    name      text COLLATE "C" NOT NULL,
    provider  text COLLATE "C" NOT NULL,
    body      bytea NOT NULL,
    PRIMARY KEY (name, seq, provider)
);
COMMENT ON TABLE ledger.settled_events IS 'Internal; each settled event as it was sent. Read it with settler archive.';

CREATE TABLE ledger.entry_rows (
    seq           bigint,
    period_start  timestamptz NOT NULL,
    period_end    timestamptz NOT NULL,
    booked_at     timestamptz NOT NULL,
    running_ms    bigint NOT NULL,
    amount_micros bigint NOT NULL,
    line          integer NOT NULL,
    vcpus         integer,
    memory_mb     integer,
    provider      text COLLATE "C",
    sandbox_id    text COLLATE "C",
    kind          text COLLATE "C" NOT NULL,
    user_id       text COLLATE "C" NOT NULL,
    session_id    text COLLATE "C",
    labels        jsonb NOT NULL,
    usd_per_hour  text,
    adjustment_id text COLLATE "C",
    origin        text,
    reason        text
);
CREATE UNIQUE INDEX entry_rows_by_sandbox ON ledger.entry_rows (sandbox_id, seq, line, provider);
CREATE UNIQUE INDEX entry_rows_by_adjustment ON ledger.entry_rows (adjustment_id) WHERE adjustment_id IS NOT NULL;
CREATE INDEX entry_rows_by_user ON ledger.entry_rows (user_id, booked_at);
CREATE INDEX entry_rows_by_session ON ledger.entry_rows (session_id) WHERE session_id IS NOT NULL;
CREATE INDEX entry_rows_by_time ON ledger.entry_rows USING brin (booked_at, period_start) WITH (autosummarize = on);
COMMENT ON TABLE ledger.entry_rows IS 'Internal; read ledger.entries.';

-- Sums are numeric, so that no run of events can overflow one. Pages are left
-- half empty, so that an update stays on its page and touches no index.
CREATE TABLE ledger.sandbox_sums (
    sandbox_id      text COLLATE "C" NOT NULL,
    provider        text COLLATE "C" NOT NULL,
    readings        bigint NOT NULL,
    running_ms      numeric NOT NULL,
    amount_micros   numeric NOT NULL,
    -- What the reading with the highest seq says.
    last_seq        bigint NOT NULL,
    user_id         text COLLATE "C" NOT NULL,
    state           text NOT NULL,
    stated_ms       bigint NOT NULL,
    stated_micros   bigint NOT NULL,
    last_link       bigint NOT NULL,
    -- The XOR of a hash of the totals before and after each reading. Where every reading
    -- starts from its predecessor's totals these cancel out, in any order, and leave last_link.
    chain           bigint NOT NULL,
    reported_seq    bigint NOT NULL,
    reported_micros bigint,
    has_gap         boolean GENERATED ALWAYS AS (
        readings <> last_seq OR chain <> last_link OR running_ms <> stated_ms OR amount_micros <> stated_micros
    ) STORED,
    PRIMARY KEY (sandbox_id, provider)
) WITH (fillfactor = 50);
CREATE INDEX sandbox_sums_by_user ON ledger.sandbox_sums (user_id);
CREATE INDEX sandbox_sums_with_gap ON ledger.sandbox_sums (has_gap) WHERE has_gap;
COMMENT ON TABLE ledger.sandbox_sums IS 'Internal; read ledger.sandbox_totals.';

-- Entries summed by everything that a view groups by.
CREATE TABLE ledger.entry_sums (
    -- A hash of the columns down to labels, which together can be too long for an index.
    grain         uuid NOT NULL,
    booked_month  date NOT NULL,
    day           date NOT NULL,
    vcpus         integer,
    memory_mb     integer,
    user_id       text COLLATE "C" NOT NULL,
    provider      text COLLATE "C",
    sandbox_id    text COLLATE "C",
    session_id    text COLLATE "C",
    kind          text COLLATE "C" NOT NULL,
    labels        jsonb NOT NULL,
    entries       bigint NOT NULL,
    running_ms    numeric NOT NULL,
    amount_micros numeric NOT NULL,
    PRIMARY KEY (user_id, booked_month, grain)
) WITH (fillfactor = 50);
CREATE INDEX entry_sums_by_day ON ledger.entry_sums (user_id, day);
CREATE INDEX entry_sums_by_session ON ledger.entry_sums (session_id) WHERE session_id IS NOT NULL;
COMMENT ON TABLE ledger.entry_sums IS 'Internal; read the views of totals.';

CREATE TABLE ledger.rejections (
    stream_seq bigint NOT NULL,
    stored_at  timestamptz NOT NULL,
    subject    text NOT NULL,
    reason     text NOT NULL,
    payload    bytea NOT NULL,
    PRIMARY KEY (stream_seq, stored_at)
);
COMMENT ON TABLE ledger.rejections IS 'Internal; read ledger.rejected_events.';

CREATE FUNCTION ledger.refuse_change() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('sandmeter.rebuilding', true) IS DISTINCT FROM 'on' THEN
        RAISE EXCEPTION 'the ledger is append-only: % on % is refused', TG_OP, TG_TABLE_NAME
            USING ERRCODE = 'restrict_violation', HINT = 'Post a credit or a charge with settler adjust.';
    END IF;
    RETURN NULL;
END
$$;

CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON ledger.settled_events
    FOR EACH STATEMENT EXECUTE FUNCTION ledger.refuse_change();
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON ledger.entry_rows
    FOR EACH STATEMENT EXECUTE FUNCTION ledger.refuse_change();
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON ledger.rejections
    FOR EACH STATEMENT EXECUTE FUNCTION ledger.refuse_change();
