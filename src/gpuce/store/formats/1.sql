-- As 0.1.1 made it. `repair` needs it for a store that was damaged before it could be migrated.
-- Text that came from users is ASCII JSON or a BLOB, since it may not be UTF-8.
-- Times are seconds since 1970.

CREATE TABLE meta (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;

CREATE TABLE submissions (
    id INTEGER PRIMARY KEY,  -- of its first job
    key TEXT NOT NULL UNIQUE,  -- a hash of the owner and the key
    fingerprint TEXT NOT NULL,  -- a hash of what was asked for
    document TEXT NOT NULL
);

CREATE TABLE jobs (
    id INTEGER PRIMARY KEY,
    submission INTEGER NOT NULL,
    uid INTEGER NOT NULL,
    subject BLOB,
    vo BLOB,
    target TEXT NOT NULL,
    name BLOB NOT NULL,
    priority INTEGER NOT NULL,
    variant TEXT,  -- its parameters and its line of a commands file
    state TEXT NOT NULL,
    lane TEXT,  -- set while it is ready to start; jobs that ask for the same share a lane
    open INTEGER NOT NULL DEFAULT 0,
    ended_at REAL,
    standing TEXT NOT NULL  -- the rest of what changes
);
CREATE INDEX jobs_ready ON jobs (lane, priority DESC, id) WHERE lane IS NOT NULL;
CREATE INDEX jobs_open ON jobs (id) WHERE open;
CREATE INDEX jobs_by_state ON jobs (state, ended_at);

CREATE TABLE dependencies (
    submission INTEGER NOT NULL,
    upon INTEGER NOT NULL,
    needs_success INTEGER NOT NULL,
    PRIMARY KEY (submission, upon)  -- deleted once it is met
) WITHOUT ROWID;
CREATE INDEX dependencies_upon ON dependencies (upon);

CREATE TABLE attempts (
    job INTEGER NOT NULL,
    serial INTEGER NOT NULL,
    receipt TEXT NOT NULL,  -- without `ended_at` while the attempt is open
    PRIMARY KEY (job, serial)
) WITHOUT ROWID;

CREATE TABLE events (
    job INTEGER NOT NULL,
    number INTEGER NOT NULL,
    at REAL NOT NULL,
    event TEXT NOT NULL,
    PRIMARY KEY (job, number)
) WITHOUT ROWID;

CREATE TABLE tokens (
    hash TEXT PRIMARY KEY,
    uid INTEGER NOT NULL,
    name TEXT NOT NULL,
    scopes TEXT NOT NULL,
    created_at REAL NOT NULL,
    expires_at REAL NOT NULL
) WITHOUT ROWID;

-- A `model.usage.Usage` as a row for each of its holdings. Purging a job keeps these.
CREATE TABLE usage (
    system TEXT NOT NULL,
    native_id TEXT NOT NULL,
    target TEXT NOT NULL,
    user TEXT NOT NULL,
    started_at REAL NOT NULL,
    ended_at REAL NOT NULL,
    queue TEXT,
    vo TEXT,
    subject TEXT,
    cpus INTEGER,
    nodes INTEGER,
    cpu_seconds REAL,
    host_memory_bytes INTEGER,
    part INTEGER NOT NULL,  -- numbers the holdings from 0
    model TEXT,
    devices REAL NOT NULL,
    kind TEXT NOT NULL,
    measured_seconds REAL NOT NULL,
    used_seconds REAL NOT NULL,
    energy_joules REAL
);
CREATE INDEX usage_in_batch ON usage (system) WHERE system != 'local';
-- Holds all that reports read, in the order in which they sum it, so that they never sort.
CREATE INDEX usage_by_group ON usage (
    user, vo, model, target, ended_at, started_at, part, devices, measured_seconds, used_seconds, energy_joules
);
