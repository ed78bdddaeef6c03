-- As release 0.1.1 wrote it.
BEGIN TRANSACTION;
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
INSERT INTO "usage" VALUES('slurm','7','slurm','alice',1736928000.0,1736938800.0,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,2.0,'gpu',0.0,0.0,NULL);
CREATE INDEX usage_in_batch ON usage (system) WHERE system != 'local';
CREATE INDEX usage_by_group ON usage (
    user, vo, model, target, ended_at, started_at, part, devices, measured_seconds, used_seconds, energy_joules
);
CREATE UNIQUE INDEX usage_by_id ON usage (system, native_id, ended_at, part);
COMMIT;
PRAGMA user_version = 1;
