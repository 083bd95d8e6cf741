-- No table has a primary key: DuckDB keeps those in memory, which would grow with the store.
-- Times are seconds since 1970, and written_at is microseconds. JSON is held as text, to the byte.
CREATE SCHEMA internal;

CREATE TABLE internal.format (version INTEGER NOT NULL);
INSERT INTO internal.format VALUES (0);

-- Each distinct message, tool list and set of parameters, once.
-- Left to choose, DuckDB picks a compression that is several times slower and twice the size.
CREATE TABLE internal.texts (
    id INTEGER NOT NULL,
    digest UUID NOT NULL,
    body VARCHAR NOT NULL USING COMPRESSION zstd
);

-- Each distinct run of text ids or token ids, once. A call names its history and its prompt's
-- tokens as whole blocks followed by a tail.
CREATE TABLE internal.blocks (id INTEGER NOT NULL, digest UUID NOT NULL, items INTEGER[] NOT NULL);

CREATE TABLE internal.calls (
    id VARCHAR NOT NULL,
    trajectory_id VARCHAR NOT NULL,
    api VARCHAR,
    model VARCHAR,
    status VARCHAR,
    error VARCHAR,
    message_blocks INTEGER[],
    message_tail INTEGER[],
    reply_id INTEGER,
    tools_id INTEGER,
    params_id INTEGER,
    sampling_id INTEGER,
    other_choices_id INTEGER,
    response_id VARCHAR,
    finish_reason VARCHAR,
    usage VARCHAR,
    prompt_blocks INTEGER[],
    prompt_tail INTEGER[],
    token_ids INTEGER[],
    logprobs DOUBLE[],
    policy_version BIGINT,
    started_at DOUBLE NOT NULL,
    ended_at DOUBLE,
    written_at BIGINT NOT NULL,
    first_written_at BIGINT NOT NULL
);

CREATE TABLE internal.trajectories (
    id VARCHAR NOT NULL,
    group_id VARCHAR,
    name VARCHAR,
    status VARCHAR,
    error VARCHAR,
    input VARCHAR,
    output VARCHAR,
    metrics VARCHAR,
    metadata VARCHAR,
    started_at DOUBLE NOT NULL,
    ended_at DOUBLE,
    writer VARCHAR NOT NULL, -- the process that opened it
    written_at BIGINT NOT NULL,
    first_written_at BIGINT NOT NULL
);

CREATE TABLE internal.rewards (
    id VARCHAR NOT NULL,
    trajectory_id VARCHAR NOT NULL,
    value DOUBLE,
    source VARCHAR,
    reason VARCHAR,
    created_at DOUBLE NOT NULL,
    written_at BIGINT NOT NULL
);

CREATE TABLE internal.verdicts (
    trajectory_id VARCHAR NOT NULL,
    run VARCHAR NOT NULL,
    step BIGINT NOT NULL,
    split VARCHAR NOT NULL,
    reward DOUBLE,
    advantage DOUBLE,
    dropped VARCHAR,
    status VARCHAR,
    error VARCHAR,
    written_at BIGINT NOT NULL
);

CREATE TABLE internal.steps (
    run VARCHAR NOT NULL,
    step BIGINT NOT NULL,
    metrics VARCHAR,
    created_at DOUBLE NOT NULL,
    written_at BIGINT NOT NULL
);
