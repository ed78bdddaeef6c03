PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE attempts (
    job INTEGER NOT NULL,
    serial INTEGER NOT NULL,
    receipt TEXT NOT NULL,  -- without `ended_at` while the attempt is open
    PRIMARY KEY (job, serial)
) WITHOUT ROWID;
INSERT INTO "attempts" VALUES(1,1,'{"node":"box","started_at":1798193407.729524,"warnings":[],"devices":[{"index":0,"uuid":"PRETEND-c45e55b6-0","model":"Pretend GPU","vendor":"pretend","kind":"gpu","measured_seconds":0.0,"mean_utilization":null,"peak_utilization":null,"peak_memory_bytes":null,"energy_joules":null,"idle_seconds":null,"series":[],"series_seconds":1.0,"unknown":{"mean_utilization":"the job was too short to measure","peak_memory_bytes":"the job was too short to measure","energy_joules":"the job was too short to measure"}},{"index":1,"uuid":"PRETEND-c45e55b6-1","model":"Pretend GPU","vendor":"pretend","kind":"gpu","measured_seconds":0.0,"mean_utilization":null,"peak_utilization":null,"peak_memory_bytes":null,"energy_joules":null,"idle_seconds":null,"series":[],"series_seconds":1.0,"unknown":{"mean_utilization":"the job was too short to measure","peak_memory_bytes":"the job was too short to measure","energy_joules":"the job was too short to measure"}}],"exit_code":0,"signal":null,"seconds":0.017294256999775826,"cpu_seconds":0.001075,"host_memory_bytes":null,"ended_at":1798193407.746951}');
INSERT INTO "attempts" VALUES(2,1,'{"node":"box","started_at":1798193407.972215,"warnings":[],"devices":[{"index":0,"uuid":"PRETEND-c45e55b6-0","model":"Pretend GPU","vendor":"pretend","kind":"gpu","measured_seconds":0.0,"mean_utilization":null,"peak_utilization":null,"peak_memory_bytes":null,"energy_joules":null,"idle_seconds":null,"series":[],"series_seconds":1.0,"unknown":{"mean_utilization":"the job was too short to measure","peak_memory_bytes":"the job was too short to measure","energy_joules":"the job was too short to measure"}}],"exit_code":3,"signal":null,"seconds":0.002023379000092973,"cpu_seconds":0.000928,"host_memory_bytes":null,"ended_at":1798193407.9742923}');
INSERT INTO "attempts" VALUES(2,2,'{"node":"box","started_at":1798193407.978866,"warnings":[],"devices":[{"index":0,"uuid":"PRETEND-c45e55b6-0","model":"Pretend GPU","vendor":"pretend","kind":"gpu","measured_seconds":0.0,"mean_utilization":null,"peak_utilization":null,"peak_memory_bytes":null,"energy_joules":null,"idle_seconds":null,"series":[],"series_seconds":1.0,"unknown":{"mean_utilization":"the job was too short to measure","peak_memory_bytes":"the job was too short to measure","energy_joules":"the job was too short to measure"}}],"exit_code":3,"signal":null,"seconds":0.006747626000105811,"cpu_seconds":0.000866,"host_memory_bytes":null,"ended_at":1798193407.9856923}');
INSERT INTO "attempts" VALUES(3,1,'{"node":"box","started_at":1798193408.0514038,"warnings":[],"devices":[{"index":1,"uuid":"PRETEND-c45e55b6-1","model":"Pretend GPU","vendor":"pretend","kind":"gpu","measured_seconds":0.0,"mean_utilization":null,"peak_utilization":null,"peak_memory_bytes":null,"energy_joules":null,"idle_seconds":null,"series":[],"series_seconds":1.0,"unknown":{"mean_utilization":"the job was too short to measure","peak_memory_bytes":"the job was too short to measure","energy_joules":"the job was too short to measure"}}],"exit_code":4,"signal":null,"seconds":0.010457241999574762,"cpu_seconds":0.001268,"host_memory_bytes":null,"ended_at":1798193408.0619354}');
INSERT INTO "attempts" VALUES(3,2,'{"node":"box","started_at":1798193408.0662036,"warnings":[],"devices":[{"index":0,"uuid":"PRETEND-c45e55b6-0","model":"Pretend GPU","vendor":"pretend","kind":"gpu","measured_seconds":0.0,"mean_utilization":null,"peak_utilization":null,"peak_memory_bytes":null,"energy_joules":null,"idle_seconds":null,"series":[],"series_seconds":1.0,"unknown":{"mean_utilization":"the job was too short to measure","peak_memory_bytes":"the job was too short to measure","energy_joules":"the job was too short to measure"}}],"exit_code":4,"signal":null,"seconds":0.0058670769994932925,"cpu_seconds":0.001351,"host_memory_bytes":null,"ended_at":1798193408.0721116}');
CREATE TABLE dependencies (
    submission INTEGER NOT NULL,
    upon INTEGER NOT NULL,
    needs_success INTEGER NOT NULL,
    PRIMARY KEY (submission, upon)  -- deleted once it is met
) WITHOUT ROWID;
INSERT INTO "dependencies" VALUES(5,4,1);
CREATE TABLE events (
    job INTEGER NOT NULL,
    number INTEGER NOT NULL,
    at REAL NOT NULL,
    event TEXT NOT NULL,
    PRIMARY KEY (job, number)
) WITHOUT ROWID;
INSERT INTO "events" VALUES(1,1,1.79819340770076680187e+09,'running');
INSERT INTO "events" VALUES(1,2,1.79819340774860119821e+09,'succeeded');
INSERT INTO "events" VALUES(2,1,1.79819340796258401874e+09,'running');
INSERT INTO "events" VALUES(2,2,1.7981934079749522209e+09,'failed');
INSERT INTO "events" VALUES(2,3,1.79819340797498750691e+09,'waiting');
INSERT INTO "events" VALUES(2,4,1.79819340797603559496e+09,'running');
INSERT INTO "events" VALUES(2,5,1.79819340798649263384e+09,'failed');
INSERT INTO "events" VALUES(3,1,1.79819340796345448498e+09,'running');
INSERT INTO "events" VALUES(3,2,1.79819340806263256067e+09,'failed');
INSERT INTO "events" VALUES(3,3,1.79819340806267094611e+09,'waiting');
INSERT INTO "events" VALUES(3,4,1.79819340806365346907e+09,'running');
INSERT INTO "events" VALUES(3,5,1.79819340807273912426e+09,'failed');
INSERT INTO "events" VALUES(6,1,1.79819340841820526121e+09,'held');
INSERT INTO "events" VALUES(7,1,1.79819340861334109305e+09,'cancelled');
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
INSERT INTO "jobs" VALUES(1,1,0,NULL,NULL,'local',X'636166E9',0,NULL,'succeeded',NULL,0,1.79819340774695110322e+09,'{"attempts":1,"serial":1}');
INSERT INTO "jobs" VALUES(2,2,0,NULL,NULL,'local',X'7368',0,'[{"n":"3"},null]','failed',NULL,0,1.7981934079856922627e+09,'{"reason":"exited with status 3","reason_code":"exit_code","attempts":2,"serial":2}');
INSERT INTO "jobs" VALUES(3,2,0,NULL,NULL,'local',X'7368',0,'[{"n":"4"},null]','failed',NULL,0,1.7981934080721116066e+09,'{"reason":"exited with status 4","reason_code":"exit_code","attempts":2,"serial":2}');
INSERT INTO "jobs" VALUES(4,4,0,NULL,NULL,'local',X'7072696E74656E76',0,NULL,'waiting','local/aac7f9eec27fb14e',0,NULL,'{}');
INSERT INTO "jobs" VALUES(5,5,0,NULL,NULL,'local',X'6563686F',0,NULL,'waiting',NULL,0,NULL,'{"blocked":true}');
INSERT INTO "jobs" VALUES(6,6,0,NULL,NULL,'local',X'74727565',0,NULL,'held',NULL,0,NULL,'{"reason":"held on request","reason_code":"held"}');
INSERT INTO "jobs" VALUES(7,7,0,NULL,NULL,'local',X'74727565',0,NULL,'cancelled',NULL,0,1.79819340861341166494e+09,'{"reason":"cancelled on request","reason_code":"cancelled"}');
CREATE TABLE meta (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
INSERT INTO "meta" VALUES('drains','{"local": "upgrade"}');
INSERT INTO "meta" VALUES('next_id','8');
INSERT INTO "meta" VALUES('settings','{}');
INSERT INTO "meta" VALUES('source','["/home/user/.config/gpuce/config.toml", false, "2"]');
INSERT INTO "meta" VALUES('targets','["local"]');
CREATE TABLE submissions (
    id INTEGER PRIMARY KEY,  -- of its first job
    key TEXT NOT NULL UNIQUE,  -- a hash of the owner and the key
    fingerprint TEXT NOT NULL,  -- a hash of what was asked for
    document TEXT NOT NULL
);
INSERT INTO "submissions" VALUES(1,'c9907fd4c54461a2fc02afe491bb509f','15e602395f960312080e19a66a25abd4','{"id":1,"count":1,"sweep":false,"owner":{"uid":0,"subject":null,"vo":null},"spec":{"command":["true"],"name":"caf\udce9","gpus":2},"submitted_at":1798193407.650232,"tag":"03bbe64314e1","warnings":[],"terms":{}}');
INSERT INTO "submissions" VALUES(2,'198c68ea6b4ffd7e4ba53d528658a1b8','fd2874d81e9f8782ec082a14e63b78cc','{"id":2,"count":2,"sweep":true,"owner":{"uid":0,"subject":null,"vo":null},"spec":{"command":["sh","-c","exit {n}"],"retries":1},"submitted_at":1798193407.950267,"tag":"9b024046563c","warnings":[],"terms":{}}');
INSERT INTO "submissions" VALUES(4,'ed48d10574765395c0c3372552ba7069','86cefe1e45b9764fdba722d2d2d9e30c','{"id":4,"count":1,"sweep":false,"owner":{"uid":0,"subject":null,"vo":null},"spec":{"command":["printenv","NAMED"],"time":3600.0},"submitted_at":1798193408.2103345,"tag":"118dca977d20","warnings":[],"terms":{}}');
INSERT INTO "submissions" VALUES(5,'772852e7ab3f4645861a448308c6dfdc','6fed23c499029e39d378991176acb62c','{"id":5,"count":1,"sweep":false,"owner":{"uid":0,"subject":null,"vo":null},"spec":{"command":["echo","after"],"gpus":0},"submitted_at":1798193408.2902322,"tag":"1a0747ee2d91","warnings":[],"terms":{}}');
INSERT INTO "submissions" VALUES(6,'d30a4f0faaab1a82fb5e3c5091286382','fb1f48b060788c996976e3dd752f4214','{"id":6,"count":1,"sweep":false,"owner":{"uid":0,"subject":null,"vo":null},"spec":{"command":["true"]},"submitted_at":1798193408.3396487,"tag":"680872a716be","warnings":[],"terms":{}}');
INSERT INTO "submissions" VALUES(7,'1527a30c6aebbaccbcd3e69354f05e9b','8affcaedcc9591d4f3b1ee23fc70b3f4','{"id":7,"count":1,"sweep":false,"owner":{"uid":0,"subject":null,"vo":null},"spec":{"command":["true"],"gpu_mem":2147483648,"share":true},"submitted_at":1798193408.5205648,"tag":"f51f045516ac","warnings":[],"terms":{}}');
CREATE TABLE tokens (
    hash TEXT PRIMARY KEY,
    uid INTEGER NOT NULL,
    name TEXT NOT NULL,
    scopes TEXT NOT NULL,
    created_at REAL NOT NULL,
    expires_at REAL NOT NULL
) WITHOUT ROWID;
INSERT INTO "tokens" VALUES('1df958cc499f2da17e78c9e03d05dab8cbb2b9e6cf7f39df8011dc7a7fe16961',0,'"portal"','compute.read compute.create compute.modify compute.cancel',1.79819340880706524847e+09,2.11355340880706524839e+09);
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
INSERT INTO "usage" VALUES('local','1','local','root',1.79819340772952389719e+09,1.79819340774681806567e+09,NULL,NULL,NULL,NULL,1,0.001075,NULL,0,'Pretend GPU',2.0,'gpu',0.0,0.0,NULL);
INSERT INTO "usage" VALUES('local','2','local','root',1.7981934079722149372e+09,1.79819340797423839564e+09,NULL,NULL,NULL,NULL,1,0.000928,NULL,0,'Pretend GPU',1.0,'gpu',0.0,0.0,NULL);
INSERT INTO "usage" VALUES('local','2.2','local','root',1.79819340797886610032e+09,1.79819340798561382293e+09,NULL,NULL,NULL,NULL,1,0.000866,NULL,0,'Pretend GPU',1.0,'gpu',0.0,0.0,NULL);
INSERT INTO "usage" VALUES('local','3','local','root',1.79819340805140376088e+09,1.79819340806186103816e+09,NULL,NULL,NULL,NULL,1,0.001268,NULL,0,'Pretend GPU',1.0,'gpu',0.0,0.0,NULL);
INSERT INTO "usage" VALUES('local','3.2','local','root',1.79819340806620359424e+09,1.79819340807207059861e+09,NULL,NULL,NULL,NULL,1,0.001351,NULL,0,'Pretend GPU',1.0,'gpu',0.0,0.0,NULL);
CREATE INDEX jobs_ready ON jobs (lane, priority DESC, id) WHERE lane IS NOT NULL;
CREATE INDEX jobs_open ON jobs (id) WHERE open;
CREATE INDEX jobs_by_state ON jobs (state, ended_at);
CREATE INDEX dependencies_upon ON dependencies (upon);
CREATE INDEX usage_in_batch ON usage (system) WHERE system != 'local';
CREATE INDEX usage_by_group ON usage (
    user, vo, model, target, ended_at, started_at, part, devices, measured_seconds, used_seconds, energy_joules
);
COMMIT;
