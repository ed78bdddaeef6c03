-- Text that came from users is ASCII JSON or a BLOB, since it may not be UTF-8. Times are seconds since 1970.

CREATE TABLE meta (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;

CREATE TABLE submissions (
    id INTEGER PRIMARY KEY,  -- of its first job
    key TEXT NOT NULL,  -- a hash of the owner and the key
    fingerprint TEXT NOT NULL,  -- a hash of what was asked for
    whole INTEGER NOT NULL,  -- 0 while its jobs are being added, and again while it is being removed
    uid INTEGER NOT NULL,
    size INTEGER NOT NULL,  -- roughly the bytes that it takes in memory
    large INTEGER NOT NULL,
    count INTEGER NOT NULL,  -- of the jobs that it began with
    target BLOB NOT NULL,
    outline TEXT,  -- if the document is long, the same without its command and its other lists
    document TEXT NOT NULL
);
CREATE UNIQUE INDEX submissions_by_key ON submissions (key) WHERE whole;
CREATE INDEX submissions_in_part ON submissions (id) WHERE NOT whole;

CREATE TABLE jobs (
    id INTEGER PRIMARY KEY,
    submission INTEGER NOT NULL,
    uid INTEGER NOT NULL,
    subject BLOB,
    vo BLOB,
    priority INTEGER NOT NULL,
    state TEXT NOT NULL,
    lane INTEGER,  -- set while it is ready to start; see `store/lanes.py`
    life TEXT,  -- set while an attempt is open
    ended_at REAL,
    due_at REAL,  -- set while it pauses between attempts
    details TEXT NOT NULL,  -- the rest of what changes
    revision TEXT NOT NULL,  -- how it differs from its submission, or empty
    -- These may be long, and are last so that reading the others does not read them.
    name BLOB NOT NULL,
    variant TEXT  -- its parameters and its line of a commands file
);
CREATE INDEX jobs_ready ON jobs (lane, priority DESC, id) WHERE lane IS NOT NULL;
CREATE INDEX jobs_open ON jobs (id) WHERE life IS NOT NULL;
CREATE INDEX jobs_pausing ON jobs (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX jobs_by_state ON jobs (state, ended_at);

-- How many jobs of each submission are in each state, so that counting never reads the jobs.
CREATE TABLE tallies (
    state TEXT NOT NULL,
    submission INTEGER NOT NULL,
    revision TEXT NOT NULL,  -- jobs that have been changed are counted apart
    uid INTEGER NOT NULL,
    subject BLOB,
    vo BLOB,
    count INTEGER NOT NULL,
    ended_at REAL,  -- the latest among those that have been in this state
    PRIMARY KEY (state, submission, revision)
) WITHOUT ROWID;
CREATE INDEX tallies_by_user ON tallies (uid, state, submission);

-- The same for each user and VO, so that counting never reads the submissions either.
CREATE TABLE totals (
    uid INTEGER NOT NULL,
    state TEXT NOT NULL,
    vo BLOB NOT NULL,  -- empty for none
    count INTEGER NOT NULL,
    PRIMARY KEY (uid, state, vo)
) WITHOUT ROWID;

-- And for each subject, apart from those, since an account can have any number of them.
CREATE TABLE subject_totals (
    subject BLOB NOT NULL,
    uid INTEGER NOT NULL,
    state TEXT NOT NULL,
    count INTEGER NOT NULL,
    PRIMARY KEY (subject, uid, state)
) WITHOUT ROWID;

-- How much of the store each user takes up; see `store/footprints.py`.
CREATE TABLE footprints (
    uid INTEGER PRIMARY KEY,
    submissions INTEGER NOT NULL,
    size INTEGER NOT NULL,
    large_size INTEGER NOT NULL
);

CREATE TABLE dependencies (
    submission INTEGER NOT NULL,
    job INTEGER NOT NULL DEFAULT 0,  -- the one that waits, or 0 if all of the submission's do
    upon INTEGER NOT NULL,
    needs_success INTEGER NOT NULL,
    PRIMARY KEY (submission, job, upon)  -- deleted once it is met
) WITHOUT ROWID;
CREATE INDEX dependencies_upon ON dependencies (upon);

-- What follows from a change that is stored, and may take longer than one commit.
CREATE TABLE chores (
    kind TEXT NOT NULL,
    subject INTEGER NOT NULL,  -- a job or a submission
    detail TEXT NOT NULL,
    PRIMARY KEY (kind, subject)
) WITHOUT ROWID;

CREATE TABLE attempts (
    job INTEGER NOT NULL,
    serial INTEGER NOT NULL,
    receipt TEXT NOT NULL,  -- without `ended_at` while the attempt is open
    PRIMARY KEY (job, serial)
) WITHOUT ROWID;

CREATE TABLE allocations (
    submission INTEGER NOT NULL,
    serial INTEGER NOT NULL,
    life TEXT,  -- set until it has been charged
    details TEXT NOT NULL,
    contents TEXT NOT NULL,  -- the attempts that have ended in it, summed up
    PRIMARY KEY (submission, serial)
) WITHOUT ROWID;
CREATE INDEX allocations_open ON allocations (submission) WHERE life IS NOT NULL;

CREATE TABLE events (
    job INTEGER NOT NULL,
    number INTEGER NOT NULL,
    at REAL NOT NULL,
    event TEXT NOT NULL,
    PRIMARY KEY (job, number)
) WITHOUT ROWID;

CREATE TABLE identities (
    kind TEXT NOT NULL,  -- ban or lease
    key TEXT NOT NULL,  -- as JSON: who is banned, or the leased uid
    document TEXT NOT NULL,
    UNIQUE (kind, key)
);

-- Lines that the journal may not have yet; see `store/journal.py`.
CREATE TABLE unjournalled (number INTEGER PRIMARY KEY, line TEXT NOT NULL);

CREATE TABLE tokens (
    hash TEXT PRIMARY KEY,
    uid INTEGER NOT NULL,
    name TEXT NOT NULL,
    scopes TEXT NOT NULL,
    created_at REAL NOT NULL,
    expires_at REAL NOT NULL,
    account TEXT,  -- tells its account from a later one with the same uid
    made_by INTEGER  -- a uid. Format 1 had neither of these
) WITHOUT ROWID;

-- A `model.usage.RunUsage` as a row for each of its holdings. Purging a job keeps these.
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
    energy_joules REAL,
    verified INTEGER,  -- 1 if the subject was proven or vouched for. Format 1 took anyone's word
    jobs INTEGER,  -- for an allocation, how many attempts it ran
    idle_part REAL  -- and the part of its time in which it ran none
);
CREATE INDEX usage_by_id ON usage (native_id);
CREATE INDEX usage_in_batch ON usage (system) WHERE system != 'local';
-- Holds all that reports read, in the order in which they sum it, so that they never sort.
CREATE INDEX usage_by_group ON usage (
    user, vo, model, target, ended_at, started_at, part, devices, measured_seconds, used_seconds, energy_joules,
    jobs, idle_part
);

CREATE TRIGGER submission_added AFTER INSERT ON submissions BEGIN
    INSERT INTO footprints VALUES (new.uid, 1, new.size, new.size * new.large) ON CONFLICT (uid) DO UPDATE SET
        submissions = submissions + 1, size = size + excluded.size, large_size = large_size + excluded.large_size;
END;
CREATE TRIGGER submission_removed AFTER DELETE ON submissions BEGIN
    UPDATE footprints SET submissions = submissions - 1, size = size - old.size,
        large_size = large_size - old.size * old.large WHERE uid = old.uid;
    DELETE FROM allocations WHERE submission = old.id;
END;
CREATE TRIGGER dependency_added AFTER INSERT ON dependencies BEGIN
    UPDATE footprints SET size = size + 32 WHERE uid = (SELECT uid FROM submissions WHERE id = new.submission);
END;
CREATE TRIGGER dependency_removed AFTER DELETE ON dependencies BEGIN
    UPDATE footprints SET size = size - 32 WHERE uid = (SELECT uid FROM submissions WHERE id = old.submission);
END;
-- Rows that no report may count. SQLite uses it only while this is `UNREPORTABLE` of `accounts/faults.py`.
CREATE INDEX usage_unreportable ON usage (part) WHERE NOT (
    started_at >= 946684800 AND ended_at BETWEEN 946684800 AND 1e11
    AND started_at BETWEEN ended_at - 1000 * 86400 AND ended_at
    AND devices BETWEEN 0 AND 200000
    AND measured_seconds BETWEEN 0 AND devices * (ended_at - started_at + 600)
    AND used_seconds BETWEEN 0 AND measured_seconds + 1
    AND ifnull(energy_joules, 0) BETWEEN 0 AND 10000 * (devices + 1) * (ended_at - started_at + 600)
);

CREATE TRIGGER tally_added AFTER INSERT ON jobs BEGIN
    UPDATE footprints SET size = size + length(new.name) + coalesce(length(new.variant), 0) + length(new.revision)
        WHERE uid = new.uid;
    INSERT INTO totals VALUES (new.uid, new.state, coalesce(new.vo, x''), 1)
        ON CONFLICT (uid, state, vo) DO UPDATE SET count = count + 1;
    INSERT INTO tallies VALUES (new.state, new.submission, new.revision, new.uid, new.subject, new.vo, 1, new.ended_at)
        ON CONFLICT (state, submission, revision) DO UPDATE SET count = count + 1, ended_at = max(ended_at, new.ended_at);
END;
CREATE TRIGGER job_revised AFTER UPDATE OF name, revision ON jobs BEGIN
    UPDATE footprints SET size = size + length(new.name) - length(old.name) + length(new.revision) - length(old.revision)
        WHERE uid = new.uid;
END;
CREATE TRIGGER tally_removed AFTER DELETE ON jobs BEGIN
    UPDATE footprints SET size = size - length(old.name) - coalesce(length(old.variant), 0) - length(old.revision)
        WHERE uid = old.uid;
    UPDATE totals SET count = count - 1 WHERE (uid, state, vo) = (old.uid, old.state, coalesce(old.vo, x''));
    DELETE FROM tallies WHERE (state, submission, revision) = (old.state, old.submission, old.revision) AND count = 1;
    UPDATE tallies SET count = count - 1 WHERE (state, submission, revision) = (old.state, old.submission, old.revision);
END;
CREATE TRIGGER tally_moved AFTER UPDATE OF state, revision ON jobs
WHEN old.state != new.state OR old.revision != new.revision BEGIN
    UPDATE totals SET count = count - 1 WHERE (uid, state, vo) = (old.uid, old.state, coalesce(old.vo, x''));
    INSERT INTO totals VALUES (new.uid, new.state, coalesce(new.vo, x''), 1)
        ON CONFLICT (uid, state, vo) DO UPDATE SET count = count + 1;
    DELETE FROM tallies WHERE (state, submission, revision) = (old.state, old.submission, old.revision) AND count = 1;
    UPDATE tallies SET count = count - 1 WHERE (state, submission, revision) = (old.state, old.submission, old.revision);
    INSERT INTO tallies VALUES (new.state, new.submission, new.revision, new.uid, new.subject, new.vo, 1, new.ended_at)
        ON CONFLICT (state, submission, revision) DO UPDATE SET count = count + 1, ended_at = max(ended_at, new.ended_at);
END;
CREATE TRIGGER subjects_job_added AFTER INSERT ON jobs WHEN new.subject IS NOT NULL BEGIN
    INSERT INTO subject_totals VALUES (new.subject, new.uid, new.state, 1)
        ON CONFLICT (subject, uid, state) DO UPDATE SET count = count + 1;
END;
CREATE TRIGGER subjects_job_removed AFTER DELETE ON jobs WHEN old.subject IS NOT NULL BEGIN
    DELETE FROM subject_totals WHERE (subject, uid, state) = (old.subject, old.uid, old.state) AND count = 1;
    UPDATE subject_totals SET count = count - 1 WHERE (subject, uid, state) = (old.subject, old.uid, old.state);
END;
CREATE TRIGGER subjects_job_moved AFTER UPDATE OF state ON jobs
WHEN new.subject IS NOT NULL AND old.state != new.state BEGIN
    DELETE FROM subject_totals WHERE (subject, uid, state) = (old.subject, old.uid, old.state) AND count = 1;
    UPDATE subject_totals SET count = count - 1 WHERE (subject, uid, state) = (old.subject, old.uid, old.state);
    INSERT INTO subject_totals VALUES (new.subject, new.uid, new.state, 1)
        ON CONFLICT (subject, uid, state) DO UPDATE SET count = count + 1;
END;
