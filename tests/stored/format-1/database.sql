PRAGMA foreign_keys=OFF;
BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO alembic_version VALUES('0001');
CREATE TABLE files (
	serial INTEGER NOT NULL, 
	id VARCHAR NOT NULL, 
	created_at BIGINT NOT NULL, 
	filename VARCHAR NOT NULL, 
	purpose VARCHAR NOT NULL, 
	bytes BIGINT NOT NULL, 
	sha256 VARCHAR NOT NULL, 
	PRIMARY KEY (serial), 
	UNIQUE (id)
);
INSERT INTO files VALUES(1,'file-15b091930528ab32c1d6830e',1799075957,'data.csv','fine-tune',2401,'89d71585a996403ea11f6780f52b8e8018c0d4fc24ddd9c76aa30577c2c4aafb');
INSERT INTO files VALUES(2,'file-0a57dd6e1e482b24eb469a8e',1799075964,'data.csv','fine-tune',2401,'89d71585a996403ea11f6780f52b8e8018c0d4fc24ddd9c76aa30577c2c4aafb');
CREATE TABLE jobs (
	serial INTEGER NOT NULL, 
	id VARCHAR NOT NULL, 
	created_at BIGINT NOT NULL, 
	status VARCHAR NOT NULL, 
	attempt INTEGER NOT NULL, 
	request JSON NOT NULL, 
	"plan" JSON NOT NULL, 
	report JSON NOT NULL, 
	progress JSON NOT NULL, 
	result JSON NOT NULL, 
	error JSON, 
	finished_at BIGINT, 
	PRIMARY KEY (serial), 
	UNIQUE (id)
);
INSERT INTO jobs VALUES(1,'ftjob-2a5d227028340480619ea679',1799075957,'succeeded',1,'{"training_file": "file-15b091930528ab32c1d6830e", "validation_file": null, "task": null, "model": "tiny-bert", "revision": null, "columns": {"text": null, "target": null}, "format": {"encoding": null, "delimiter": null, "header": null}, "suffix": "pets", "tuning": null, "precision": "auto", "seed": 0, "hyperparameters": {"n_epochs": null, "max_steps": 40, "batch_size": null, "learning_rate": 0.003, "warmup_ratio": null, "weight_decay": null, "max_length": null, "lora_rank": null, "patience": null, "refit": null}, "metadata": null}','{"name": "pets", "task": "classification", "base": {"id": "tiny-bert", "revision": "4cb9f6920360d2c261523c2d2e0bf9a8e3adb990", "license": null, "on_hub": false}, "parent": null, "training_files": [{"id": "file-15b091930528ab32c1d6830e", "filename": "data.csv", "sha256": "89d71585a996403ea11f6780f52b8e8018c0d4fc24ddd9c76aa30577c2c4aafb"}], "validation_file": null, "columns": {"text": "text", "target": "label"}, "format": {"encoding": "ascii", "delimiter": ",", "header": true}, "labels": ["10", "<b>2</b>|", "apple", "zebra"], "tuning": "lora", "precision": "auto", "seed": 0, "recipe": {"n_epochs": 3, "max_steps": 40, "batch_size": 8, "learning_rate": 0.003, "warmup_ratio": 0.06, "weight_decay": 0.01, "max_length": 512, "lora_rank": 16, "patience": 3, "refit": false}}','{"rows": {"read": 120, "used": 120, "skipped": 0, "training": 113, "validation": 7, "truncated": 0}, "format": {"encoding": "ascii", "delimiter": ",", "header": true}, "labels": {"10": 30, "<b>2</b>|": 30, "apple": 30, "zebra": 30}, "examples": [{"text": "stripes stripes 0", "target": "zebra"}, {"text": "fruit fruit 0", "target": "apple"}, {"text": "ten ten 0", "target": "10"}, {"text": "two two 0", "target": "<b>2</b>|"}, {"text": "stripes stripes 1", "target": "zebra"}], "skipped": [], "warnings": []}','{"step": 40, "total_steps": 40, "seconds_left": 0.0}','{"precision": "int8", "device": "cpu", "steps": 40, "trained_tokens": 1824, "train_seconds": 0.2708320019992243, "examples_per_second": 1122.467056167427, "fine_tuned_model": "pets:1", "served_precision": "int8", "peak_memory_bytes": 691167232, "metrics": {"accuracy": 1.0, "macro_f1": 1.0, "loss": 0.012782702488558633}, "baseline": {"accuracy": 0.42857142857142855, "macro_f1": 0.15, "loss": 1.3862943611198906}, "beats_baseline": true}',NULL,1799075964);
INSERT INTO jobs VALUES(2,'ftjob-82f50d4c027b677131c2ef4e',1799075964,'running',1,'{"training_file": "file-0a57dd6e1e482b24eb469a8e", "validation_file": null, "task": null, "model": "tiny-bert", "revision": null, "columns": {"text": null, "target": null}, "format": {"encoding": null, "delimiter": null, "header": null}, "suffix": "pets", "tuning": null, "precision": "auto", "seed": 0, "hyperparameters": {"n_epochs": null, "max_steps": 5, "batch_size": null, "learning_rate": null, "warmup_ratio": null, "weight_decay": null, "max_length": null, "lora_rank": null, "patience": null, "refit": null}, "metadata": null}','{"name": "pets", "task": "classification", "base": {"id": "tiny-bert", "revision": "4cb9f6920360d2c261523c2d2e0bf9a8e3adb990", "license": null, "on_hub": false}, "parent": null, "training_files": [{"id": "file-0a57dd6e1e482b24eb469a8e", "filename": "data.csv", "sha256": "89d71585a996403ea11f6780f52b8e8018c0d4fc24ddd9c76aa30577c2c4aafb"}], "validation_file": null, "columns": {"text": "text", "target": "label"}, "format": {"encoding": "ascii", "delimiter": ",", "header": true}, "labels": ["10", "<b>2</b>|", "apple", "zebra"], "tuning": "lora", "precision": "auto", "seed": 0, "recipe": {"n_epochs": 1, "max_steps": 5, "batch_size": 8, "learning_rate": 0.0006, "warmup_ratio": 0.06, "weight_decay": 0.01, "max_length": 512, "lora_rank": 16, "patience": 3, "refit": false}}','{"rows": {"read": 120, "used": 120, "skipped": 0, "training": 113, "validation": 7, "truncated": null}, "format": {"encoding": "ascii", "delimiter": ",", "header": true}, "labels": {"10": 30, "<b>2</b>|": 30, "apple": 30, "zebra": 30}, "examples": [{"text": "stripes stripes 0", "target": "zebra"}, {"text": "fruit fruit 0", "target": "apple"}, {"text": "ten ten 0", "target": "10"}, {"text": "two two 0", "target": "<b>2</b>|"}, {"text": "stripes stripes 1", "target": "zebra"}], "skipped": [], "warnings": []}','{}','{}',NULL,NULL);
CREATE TABLE events (
	serial INTEGER NOT NULL, 
	id VARCHAR NOT NULL, 
	created_at BIGINT NOT NULL, 
	job_id VARCHAR NOT NULL, 
	level VARCHAR NOT NULL, 
	message VARCHAR NOT NULL, 
	data JSON, 
	PRIMARY KEY (serial), 
	UNIQUE (id), 
	FOREIGN KEY(job_id) REFERENCES jobs (id)
);
INSERT INTO events VALUES(1,'ftevent-73cd5423e842f7bd63e92501',1799075957,'ftjob-2a5d227028340480619ea679','info','Queued: classification with tiny-bert.','null');
INSERT INTO events VALUES(2,'ftevent-901e157425683d0e06d2bdc0',1799075963,'ftjob-2a5d227028340480619ea679','info','Training on 113 rows, in int8 on cpu.','null');
INSERT INTO events VALUES(16,'ftevent-70d5a60274237d1b83d8c4df',1799075964,'ftjob-2a5d227028340480619ea679','info','Validation at step 13: accuracy 1.0000, macro_f1 1.0000, loss 0.1956','{"step": 13, "valid_accuracy": 1.0, "valid_macro_f1": 1.0, "valid_loss": 0.1955721718924386}');
INSERT INTO events VALUES(30,'ftevent-7126bd7246a66733f5ab0ace',1799075964,'ftjob-2a5d227028340480619ea679','info','Validation at step 26: accuracy 1.0000, macro_f1 1.0000, loss 0.0235','{"step": 26, "valid_accuracy": 1.0, "valid_macro_f1": 1.0, "valid_loss": 0.023530080914497375}');
INSERT INTO events VALUES(45,'ftevent-a51494e2fe02e4068456bb6f',1799075964,'ftjob-2a5d227028340480619ea679','info','Validation at step 40: accuracy 1.0000, macro_f1 1.0000, loss 0.0128','{"step": 40, "valid_accuracy": 1.0, "valid_macro_f1": 1.0, "valid_loss": 0.012782702488558633}');
INSERT INTO events VALUES(46,'ftevent-9637394c41db0255f5354aa9',1799075964,'ftjob-2a5d227028340480619ea679','info','Measuring the saved model.','null');
INSERT INTO events VALUES(47,'ftevent-b7edc24934f3b11253cc0cf6',1799075964,'ftjob-2a5d227028340480619ea679','info','Registered pets:1, served in int8.','null');
INSERT INTO events VALUES(48,'ftevent-bd8918671adee18f43841455',1799075964,'ftjob-82f50d4c027b677131c2ef4e','info','Queued: classification with tiny-bert.','null');
CREATE TABLE versions (
	name VARCHAR NOT NULL, 
	number INTEGER NOT NULL, 
	job_id VARCHAR NOT NULL, 
	created_at BIGINT NOT NULL, 
	deleted BOOLEAN NOT NULL, 
	PRIMARY KEY (name, number), 
	UNIQUE (job_id), 
	FOREIGN KEY(job_id) REFERENCES jobs (id)
);
INSERT INTO versions VALUES('pets',1,'ftjob-2a5d227028340480619ea679',1799075964,0);
CREATE TABLE aliases (
	name VARCHAR NOT NULL, 
	alias VARCHAR NOT NULL, 
	number INTEGER NOT NULL, 
	PRIMARY KEY (name, alias), 
	FOREIGN KEY(name, number) REFERENCES versions (name, number)
);
INSERT INTO aliases VALUES('pets','production',1);
CREATE INDEX ix_jobs_status ON jobs (status);
CREATE INDEX ix_events_job_id ON events (job_id);
COMMIT;
