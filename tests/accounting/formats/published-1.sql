-- As release 0.1.1 wrote it.
BEGIN TRANSACTION;
CREATE TABLE months (site TEXT, kind TEXT, month TEXT, digest TEXT, PRIMARY KEY (site, kind, month));
CREATE TABLE pending (staged BLOB PRIMARY KEY, layout TEXT NOT NULL);
CREATE TABLE runs (
        system TEXT, native_id TEXT, started_at REAL, ended_at REAL, site TEXT, kind TEXT, origin TEXT,
        PRIMARY KEY (system, native_id, site, kind, ended_at)
    ) WITHOUT ROWID;
INSERT INTO "runs" VALUES('slurm','7',1736928000.0,1736938800.0,'S','jobs','imported');
COMMIT;
PRAGMA user_version = 1;
