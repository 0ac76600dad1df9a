BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0003');
CREATE TABLE aliases (
	name VARCHAR NOT NULL, 
	alias VARCHAR NOT NULL, 
	number INTEGER NOT NULL, 
	PRIMARY KEY (name, alias), 
	FOREIGN KEY(name, number) REFERENCES versions (name, number)
);
INSERT INTO "aliases" VALUES('pets','production',1);
CREATE TABLE batches (
	serial INTEGER NOT NULL, 
	id VARCHAR NOT NULL, 
	status VARCHAR NOT NULL, 
	endpoint VARCHAR NOT NULL, 
	input_file_id VARCHAR NOT NULL, 
	created_at BIGINT NOT NULL, 
	lease_ends BIGINT NOT NULL, 
	details JSON NOT NULL, 
	PRIMARY KEY (serial), 
	UNIQUE (id)
);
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
INSERT INTO "events" VALUES(1,'ftevent-cfa5f1be453a7a3dd2c42572',1799087008,'ftjob-85675f5fbac11c70de608fb6','info','Queued: classification with tiny-bert.','null');
INSERT INTO "events" VALUES(2,'ftevent-f897ea44302249bb5b211dd5',1799087014,'ftjob-85675f5fbac11c70de608fb6','info','Training on 113 rows, in int8 on cpu.','null');
INSERT INTO "events" VALUES(3,'ftevent-f3f0480e74c89a6ed1403551',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 1/40: loss 1.3898, 694.9 examples/s, 0 s left','{"step": 1, "total_steps": 40, "seconds_left": 0.4, "train_loss": 1.3898032903671265, "learning_rate": 0.001, "examples_per_second": 694.8986621375731}');
INSERT INTO "events" VALUES(4,'ftevent-e4bac9e5aa021bbe4c396e5c',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 2/40: loss 1.4714, 962.6 examples/s, 0 s left','{"step": 2, "total_steps": 40, "seconds_left": 0.3, "train_loss": 1.471353530883789, "learning_rate": 0.002, "examples_per_second": 962.6452722875049}');
INSERT INTO "events" VALUES(5,'ftevent-31407f22fee1ce9679e745c7',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 3/40: loss 1.3764, 1112.5 examples/s, 0 s left','{"step": 3, "total_steps": 40, "seconds_left": 0.3, "train_loss": 1.3764203786849976, "learning_rate": 0.003, "examples_per_second": 1112.4705399295326}');
INSERT INTO "events" VALUES(6,'ftevent-4e8ce82b59224062b019cb73',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 4/40: loss 1.3788, 1210.6 examples/s, 0 s left','{"step": 4, "total_steps": 40, "seconds_left": 0.2, "train_loss": 1.3787500858306885, "learning_rate": 0.003, "examples_per_second": 1210.612669645682}');
INSERT INTO "events" VALUES(7,'ftevent-da6e376dcdbad918e18dee11',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 5/40: loss 1.3200, 1278.8 examples/s, 0 s left','{"step": 5, "total_steps": 40, "seconds_left": 0.2, "train_loss": 1.3200314044952393, "learning_rate": 0.002918918918918919, "examples_per_second": 1278.816777453599}');
INSERT INTO "events" VALUES(8,'ftevent-7109b923d782e9a8d23d8780',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 6/40: loss 1.3404, 1329.3 examples/s, 0 s left','{"step": 6, "total_steps": 40, "seconds_left": 0.2, "train_loss": 1.3403702974319458, "learning_rate": 0.002837837837837838, "examples_per_second": 1329.292542608274}');
INSERT INTO "events" VALUES(9,'ftevent-dace4438af987844ab7efb57',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 7/40: loss 1.2692, 1368.3 examples/s, 0 s left','{"step": 7, "total_steps": 40, "seconds_left": 0.2, "train_loss": 1.2692245244979858, "learning_rate": 0.002756756756756757, "examples_per_second": 1368.2692211697895}');
INSERT INTO "events" VALUES(10,'ftevent-ad92ed542fc48bbfa22e6f56',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 8/40: loss 1.3144, 1389.7 examples/s, 0 s left','{"step": 8, "total_steps": 40, "seconds_left": 0.2, "train_loss": 1.3144317865371704, "learning_rate": 0.0026756756756756758, "examples_per_second": 1389.689920974536}');
INSERT INTO "events" VALUES(11,'ftevent-43b8b720e5ee13fd75657491',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 9/40: loss 1.1975, 1397.9 examples/s, 0 s left','{"step": 9, "total_steps": 40, "seconds_left": 0.2, "train_loss": 1.1975177526474, "learning_rate": 0.002594594594594595, "examples_per_second": 1397.9214799157469}');
INSERT INTO "events" VALUES(12,'ftevent-eef810ec52ee2fa94830aff5',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 10/40: loss 1.2696, 1405.2 examples/s, 0 s left','{"step": 10, "total_steps": 40, "seconds_left": 0.2, "train_loss": 1.2696399688720703, "learning_rate": 0.0025135135135135136, "examples_per_second": 1405.2320429453262}');
INSERT INTO "events" VALUES(13,'ftevent-772cb037c7f247ea88cd7ca7',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 11/40: loss 1.3415, 1321.7 examples/s, 0 s left','{"step": 11, "total_steps": 40, "seconds_left": 0.2, "train_loss": 1.3415443897247314, "learning_rate": 0.0024324324324324327, "examples_per_second": 1321.6889736631801}');
INSERT INTO "events" VALUES(14,'ftevent-75807399ec495c611fcdc22e',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 12/40: loss 1.3129, 1318.1 examples/s, 0 s left','{"step": 12, "total_steps": 40, "seconds_left": 0.2, "train_loss": 1.312905192375183, "learning_rate": 0.0023513513513513514, "examples_per_second": 1318.1062452478816}');
INSERT INTO "events" VALUES(15,'ftevent-254d15ec26776220946f5d6a',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 13/40: loss 1.0981, 1324.0 examples/s, 0 s left','{"step": 13, "total_steps": 40, "seconds_left": 0.2, "train_loss": 1.0981208086013794, "learning_rate": 0.0022702702702702706, "examples_per_second": 1323.970339899966}');
INSERT INTO "events" VALUES(16,'ftevent-f4b166d7282a238650dda6d8',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Validation at step 13: accuracy 1.0000, macro_f1 1.0000, loss 1.1143','{"step": 13, "valid_accuracy": 1.0, "valid_macro_f1": 1.0, "valid_loss": 1.1143241609845842}');
INSERT INTO "events" VALUES(17,'ftevent-097265a2c8623523a2856057',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 14/40: loss 0.9844, 1331.8 examples/s, 0 s left','{"step": 14, "total_steps": 40, "seconds_left": 0.1, "train_loss": 0.9843530654907227, "learning_rate": 0.0021891891891891893, "examples_per_second": 1331.847761879726}');
INSERT INTO "events" VALUES(18,'ftevent-e62e845ec0bad3fb985c5708',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 15/40: loss 1.1215, 1340.3 examples/s, 0 s left','{"step": 15, "total_steps": 40, "seconds_left": 0.1, "train_loss": 1.1215041875839233, "learning_rate": 0.0021081081081081084, "examples_per_second": 1340.3037192358954}');
INSERT INTO "events" VALUES(19,'ftevent-232844b8c7befd911548a9a9',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 16/40: loss 1.0094, 1355.4 examples/s, 0 s left','{"step": 16, "total_steps": 40, "seconds_left": 0.1, "train_loss": 1.009359359741211, "learning_rate": 0.002027027027027027, "examples_per_second": 1355.364905600501}');
INSERT INTO "events" VALUES(20,'ftevent-ae703f206aa2e8769a27c120',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 17/40: loss 0.8589, 1371.9 examples/s, 0 s left','{"step": 17, "total_steps": 40, "seconds_left": 0.1, "train_loss": 0.8588881492614746, "learning_rate": 0.001945945945945946, "examples_per_second": 1371.9204427050781}');
INSERT INTO "events" VALUES(21,'ftevent-ca202327c9142384d29f4fc9',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 18/40: loss 0.8117, 1377.4 examples/s, 0 s left','{"step": 18, "total_steps": 40, "seconds_left": 0.1, "train_loss": 0.8116807341575623, "learning_rate": 0.0018648648648648648, "examples_per_second": 1377.4240400467122}');
INSERT INTO "events" VALUES(22,'ftevent-ab9d3bf75b0e2c77f634af67',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 19/40: loss 0.7911, 1377.2 examples/s, 0 s left','{"step": 19, "total_steps": 40, "seconds_left": 0.1, "train_loss": 0.7910543084144592, "learning_rate": 0.001783783783783784, "examples_per_second": 1377.2117819274597}');
INSERT INTO "events" VALUES(23,'ftevent-2a0cf8f8841f00072dfe1687',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 20/40: loss 0.7022, 1388.3 examples/s, 0 s left','{"step": 20, "total_steps": 40, "seconds_left": 0.1, "train_loss": 0.7022044658660889, "learning_rate": 0.0017027027027027026, "examples_per_second": 1388.3377631510245}');
INSERT INTO "events" VALUES(24,'ftevent-fbe5f35a661a356d0f84d38b',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 21/40: loss 0.8060, 1400.0 examples/s, 0 s left','{"step": 21, "total_steps": 40, "seconds_left": 0.1, "train_loss": 0.8060009479522705, "learning_rate": 0.0016216216216216218, "examples_per_second": 1399.9503078586124}');
INSERT INTO "events" VALUES(25,'ftevent-4816b9e2cd499ac068a05336',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 22/40: loss 0.6617, 1411.8 examples/s, 0 s left','{"step": 22, "total_steps": 40, "seconds_left": 0.1, "train_loss": 0.6616798043251038, "learning_rate": 0.0015405405405405405, "examples_per_second": 1411.8016830218291}');
INSERT INTO "events" VALUES(26,'ftevent-f7797d6fbbe7ad2ca6381684',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 23/40: loss 0.6370, 1422.9 examples/s, 0 s left','{"step": 23, "total_steps": 40, "seconds_left": 0.1, "train_loss": 0.6370471119880676, "learning_rate": 0.0014594594594594596, "examples_per_second": 1422.8532809567264}');
INSERT INTO "events" VALUES(27,'ftevent-56288eb91192a756392d834b',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 24/40: loss 0.4258, 1425.0 examples/s, 0 s left','{"step": 24, "total_steps": 40, "seconds_left": 0.1, "train_loss": 0.42582008242607117, "learning_rate": 0.0013783783783783785, "examples_per_second": 1425.0216531428384}');
INSERT INTO "events" VALUES(28,'ftevent-4f3d804fa31c84d26e5a6bce',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 25/40: loss 0.6041, 1425.9 examples/s, 0 s left','{"step": 25, "total_steps": 40, "seconds_left": 0.1, "train_loss": 0.6041128039360046, "learning_rate": 0.0012972972972972974, "examples_per_second": 1425.8765006211559}');
INSERT INTO "events" VALUES(29,'ftevent-8275700af97985cbde341015',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 26/40: loss 0.3890, 1427.1 examples/s, 0 s left','{"step": 26, "total_steps": 40, "seconds_left": 0.1, "train_loss": 0.3890378177165985, "learning_rate": 0.0012162162162162164, "examples_per_second": 1427.0555578218978}');
INSERT INTO "events" VALUES(30,'ftevent-34d5a7d87b17e4513a8f03c6',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Validation at step 26: accuracy 1.0000, macro_f1 1.0000, loss 0.5449','{"step": 26, "valid_accuracy": 1.0, "valid_macro_f1": 1.0, "valid_loss": 0.5449342727661133}');
INSERT INTO "events" VALUES(31,'ftevent-8ab8d02e6cf64af596b4a68d',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 27/40: loss 0.5995, 1391.7 examples/s, 0 s left','{"step": 27, "total_steps": 40, "seconds_left": 0.1, "train_loss": 0.5994520783424377, "learning_rate": 0.0011351351351351353, "examples_per_second": 1391.734164894954}');
INSERT INTO "events" VALUES(32,'ftevent-0129d4e80f48c834a20e2143',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 28/40: loss 0.3559, 1394.7 examples/s, 0 s left','{"step": 28, "total_steps": 40, "seconds_left": 0.1, "train_loss": 0.35587266087532043, "learning_rate": 0.0010540540540540542, "examples_per_second": 1394.7260696531919}');
INSERT INTO "events" VALUES(33,'ftevent-6393d8eb900dce30a1291e34',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 29/40: loss 0.4330, 1397.7 examples/s, 0 s left','{"step": 29, "total_steps": 40, "seconds_left": 0.1, "train_loss": 0.4330161511898041, "learning_rate": 0.000972972972972973, "examples_per_second": 1397.7059420038613}');
INSERT INTO "events" VALUES(34,'ftevent-f4a23e8dadb38d82606f7ae6',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 30/40: loss 0.3638, 1400.8 examples/s, 0 s left','{"step": 30, "total_steps": 40, "seconds_left": 0.1, "train_loss": 0.3638019859790802, "learning_rate": 0.000891891891891892, "examples_per_second": 1400.7695530183228}');
INSERT INTO "events" VALUES(35,'ftevent-0cc9abbb69f517b79490c7d5',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 31/40: loss 0.3966, 1408.0 examples/s, 0 s left','{"step": 31, "total_steps": 40, "seconds_left": 0.0, "train_loss": 0.3966003656387329, "learning_rate": 0.0008108108108108109, "examples_per_second": 1407.9546319865613}');
INSERT INTO "events" VALUES(36,'ftevent-433bae3ce32fd04f38d10fbe',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 32/40: loss 0.3871, 1406.4 examples/s, 0 s left','{"step": 32, "total_steps": 40, "seconds_left": 0.0, "train_loss": 0.3870773911476135, "learning_rate": 0.0007297297297297298, "examples_per_second": 1406.4130260484992}');
INSERT INTO "events" VALUES(37,'ftevent-e0383c591341f8b497e5ddfc',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 33/40: loss 0.2307, 1413.2 examples/s, 0 s left','{"step": 33, "total_steps": 40, "seconds_left": 0.0, "train_loss": 0.23072513937950134, "learning_rate": 0.0006486486486486487, "examples_per_second": 1413.1518583930392}');
INSERT INTO "events" VALUES(38,'ftevent-79261d8ea4904928be864a0f',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 34/40: loss 0.2541, 1420.1 examples/s, 0 s left','{"step": 34, "total_steps": 40, "seconds_left": 0.0, "train_loss": 0.2540675699710846, "learning_rate": 0.0005675675675675676, "examples_per_second": 1420.090265766593}');
INSERT INTO "events" VALUES(39,'ftevent-75a4eac40822a812372a6d56',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 35/40: loss 0.2360, 1427.0 examples/s, 0 s left','{"step": 35, "total_steps": 40, "seconds_left": 0.0, "train_loss": 0.2359662503004074, "learning_rate": 0.0004864864864864865, "examples_per_second": 1426.967025613872}');
INSERT INTO "events" VALUES(40,'ftevent-b4fb8e4c02e413e1e4d275f1',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 36/40: loss 0.2685, 1433.6 examples/s, 0 s left','{"step": 36, "total_steps": 40, "seconds_left": 0.0, "train_loss": 0.2685319185256958, "learning_rate": 0.00040540540540540544, "examples_per_second": 1433.5978333237251}');
INSERT INTO "events" VALUES(41,'ftevent-05813e36c0d11f3a8f1f18c7',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 37/40: loss 0.3495, 1439.7 examples/s, 0 s left','{"step": 37, "total_steps": 40, "seconds_left": 0.0, "train_loss": 0.34952235221862793, "learning_rate": 0.00032432432432432436, "examples_per_second": 1439.6772255722858}');
INSERT INTO "events" VALUES(42,'ftevent-f59973ac4204f990364f935d',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 38/40: loss 0.2996, 1445.8 examples/s, 0 s left','{"step": 38, "total_steps": 40, "seconds_left": 0.0, "train_loss": 0.29962870478630066, "learning_rate": 0.00024324324324324326, "examples_per_second": 1445.8401011475337}');
INSERT INTO "events" VALUES(43,'ftevent-4528ee02fa41743266665560',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 39/40: loss 0.1973, 1446.7 examples/s, 0 s left','{"step": 39, "total_steps": 40, "seconds_left": 0.0, "train_loss": 0.1972549706697464, "learning_rate": 0.00016216216216216218, "examples_per_second": 1446.6817054849023}');
INSERT INTO "events" VALUES(44,'ftevent-96892c89b864cb47908b4a53',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Step 40/40: loss 0.1935, 1445.3 examples/s, 0 s left','{"step": 40, "total_steps": 40, "seconds_left": 0.0, "train_loss": 0.1935030072927475, "learning_rate": 8.108108108108109e-05, "examples_per_second": 1445.265027472229}');
INSERT INTO "events" VALUES(45,'ftevent-a342c6d0c914139a5c830a71',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Validation at step 40: accuracy 1.0000, macro_f1 1.0000, loss 0.2593','{"step": 40, "valid_accuracy": 1.0, "valid_macro_f1": 1.0, "valid_loss": 0.25929655347551617}');
INSERT INTO "events" VALUES(46,'ftevent-6f6de7de0f0a9c662c6364b1',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Measuring the saved model.','null');
INSERT INTO "events" VALUES(47,'ftevent-4d5414eb904e62d3de0210f5',1799087015,'ftjob-85675f5fbac11c70de608fb6','info','Registered pets:1, served in int8.','null');
INSERT INTO "events" VALUES(48,'ftevent-3f38d505a8d48c39528619e9',1799087017,'ftjob-7756da6adc7b1d40f58c01a7','info','Queued: classification with tiny-bert.','null');
INSERT INTO "events" VALUES(49,'ftevent-757762d26a4f4d27ccf1f475',1799087022,'ftjob-7756da6adc7b1d40f58c01a7','info','Training on 113 rows, in int8 on cpu.','null');
INSERT INTO "events" VALUES(50,'ftevent-816806f98201883931d4f2be',1799087022,'ftjob-7756da6adc7b1d40f58c01a7','info','Step 1/150: loss 1.3883, 738.3 examples/s, 2 s left','{"step": 1, "total_steps": 150, "seconds_left": 1.6, "train_loss": 1.3883057832717896, "learning_rate": 6.666666666666666e-05, "examples_per_second": 738.2897555895856}');
INSERT INTO "events" VALUES(51,'ftevent-99b7948f9e066916b0bb4b3e',1799087022,'ftjob-7756da6adc7b1d40f58c01a7','info','Step 3/150: loss 1.3896, 1157.4 examples/s, 1 s left','{"step": 3, "total_steps": 150, "seconds_left": 1.0, "train_loss": 1.3896015286445618, "learning_rate": 0.00019999999999999998, "examples_per_second": 1157.4109240666883}');
INSERT INTO "events" VALUES(52,'ftevent-d9068633b2bfd6f1e6ac8bce',1799087022,'ftjob-7756da6adc7b1d40f58c01a7','info','Step 6/150: loss 1.3944, 1385.0 examples/s, 1 s left','{"step": 6, "total_steps": 150, "seconds_left": 0.8, "train_loss": 1.394372542699178, "learning_rate": 0.00039999999999999996, "examples_per_second": 1384.9665402011922}');
INSERT INTO "events" VALUES(53,'ftevent-0ab38cda0360841c64126aae',1799087023,'ftjob-7756da6adc7b1d40f58c01a7','info','Step 9/150: loss 1.3736, 1463.3 examples/s, 1 s left','{"step": 9, "total_steps": 150, "seconds_left": 0.8, "train_loss": 1.3735629320144653, "learning_rate": 0.0006, "examples_per_second": 1463.2608081988972}');
INSERT INTO "events" VALUES(54,'ftevent-5a5175bbcf6f2905cacce884',1799087023,'ftjob-7756da6adc7b1d40f58c01a7','info','Step 12/150: loss 1.4260, 1480.8 examples/s, 1 s left','{"step": 12, "total_steps": 150, "seconds_left": 0.7, "train_loss": 1.4260058005650837, "learning_rate": 0.0005914893617021276, "examples_per_second": 1480.8415957568013}');
INSERT INTO "events" VALUES(55,'ftevent-011606ca0b01fea2ecc4bd84',1799087023,'ftjob-7756da6adc7b1d40f58c01a7','info','Paused.','null');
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
INSERT INTO "files" VALUES(1,'file-be6439f3adbac8870e7d7488',1799087008,'data.csv','fine-tune',2401,'89d71585a996403ea11f6780f52b8e8018c0d4fc24ddd9c76aa30577c2c4aafb');
INSERT INTO "files" VALUES(2,'file-3fbe8cdfc6f7292bb54bcd24',1799087017,'data.csv','fine-tune',2401,'89d71585a996403ea11f6780f52b8e8018c0d4fc24ddd9c76aa30577c2c4aafb');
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
	finished_at BIGINT, worker VARCHAR, lease_ends BIGINT, checkpoint JSON, crashes INTEGER DEFAULT '0' NOT NULL, interruptions INTEGER DEFAULT '0' NOT NULL, request_hash VARCHAR, idempotency_key VARCHAR, 
	PRIMARY KEY (serial), 
	UNIQUE (id)
);
INSERT INTO "jobs" VALUES(1,'ftjob-85675f5fbac11c70de608fb6',1799087008,'succeeded',1,'{"training_file": "file-be6439f3adbac8870e7d7488", "teacher": null, "unlabelled_file": null, "validation_file": null, "task": null, "model": "tiny-bert", "revision": null, "columns": {"text": null, "target": null}, "format": {"encoding": null, "delimiter": null, "header": null, "sheet": null, "key": null, "label_separator": null, "decimal": null}, "suffix": "pets", "tuning": null, "precision": "auto", "long_text": "window", "devices": 1, "seed": 0, "hyperparameters": {"n_epochs": null, "max_steps": 40, "batch_size": null, "learning_rate": 0.003, "learning_rate_multiplier": null, "warmup_ratio": null, "weight_decay": null, "max_length": null, "lora_rank": 2, "patience": null, "refit": null}, "search": null, "metadata": null}','{"name": "pets", "task": "classification", "base": {"id": "tiny-bert", "revision": "4cb9f6920360d2c261523c2d2e0bf9a8e3adb990", "license": null, "on_hub": false}, "parent": null, "training_files": [{"id": "file-be6439f3adbac8870e7d7488", "filename": "data.csv", "sha256": "89d71585a996403ea11f6780f52b8e8018c0d4fc24ddd9c76aa30577c2c4aafb"}], "validation_file": null, "columns": {"text": "text", "target": "label"}, "format": {"encoding": "ascii", "delimiter": ",", "header": true, "sheet": null, "key": null, "label_separator": null, "decimal": null}, "labels": ["10", "<b>2</b>|", "apple", "zebra"], "tuning": "lora", "precision": "auto", "long_text": "window", "devices": 1, "search": null, "is_trial": false, "teacher": null, "unlabelled_file": null, "seed": 0, "recipe": {"n_epochs": 3, "max_steps": 40, "batch_size": 8, "learning_rate": 0.003, "warmup_ratio": 0.06, "weight_decay": 0.01, "max_length": 512, "lora_rank": 2, "patience": 3, "refit": false}}','{"rows": {"read": 120, "used": 120, "skipped": 0, "training": 113, "validation": 7, "truncated": 0, "windowed": 0}, "format": {"encoding": "ascii", "delimiter": ",", "header": true, "sheet": null, "key": null, "label_separator": null, "decimal": null}, "columns": ["text", "label"], "labels": {"10": 30, "<b>2</b>|": 30, "apple": 30, "zebra": 30}, "target_range": null, "examples": [{"text": "stripes stripes 0", "target": "zebra"}, {"text": "fruit fruit 0", "target": "apple"}, {"text": "ten ten 0", "target": "10"}, {"text": "two two 0", "target": "<b>2</b>|"}, {"text": "stripes stripes 1", "target": "zebra"}], "duplicates": 0, "conflicts": 0, "overlap": 0, "input_tokens": {"median": 5, "p95": 5, "max": 5, "total": 600}, "target_tokens": null, "estimated_seconds": null, "skipped": [], "warnings": []}','{"step": 40, "total_steps": 40, "seconds_left": 0.0}','{"precision": "int8", "device": "cpu", "steps": 40, "best_step": 40, "trained_tokens": 1824, "train_seconds": 0.21034204399984446, "examples_per_second": 1445.265027472229, "fine_tuned_model": "pets:1", "served_precision": "int8", "peak_memory_bytes": 696045568, "metrics": {"accuracy": 1.0, "macro_f1": 1.0, "loss": 0.1527390820639474}, "baseline": {"accuracy": 0.42857142857142855, "macro_f1": 0.15, "loss": 1.3862943649291992}, "beats_baseline": true, "latency_ms": null}',NULL,1799087015,'worker-b747d6def8a285ef63f1e02b',1799087044,NULL,0,0,'7c73615e492231d483f7ac0c8b7fa94d8508aede058fdbbd84be9e6a5248a580',NULL);
INSERT INTO "jobs" VALUES(2,'ftjob-7756da6adc7b1d40f58c01a7',1799087017,'paused',1,'{"training_file": "file-3fbe8cdfc6f7292bb54bcd24", "teacher": null, "unlabelled_file": null, "validation_file": null, "task": null, "model": "tiny-bert", "revision": null, "columns": {"text": null, "target": null}, "format": {"encoding": null, "delimiter": null, "header": null, "sheet": null, "key": null, "label_separator": null, "decimal": null}, "suffix": "pets", "tuning": null, "precision": "auto", "long_text": "window", "devices": 1, "seed": 0, "hyperparameters": {"n_epochs": null, "max_steps": 150, "batch_size": null, "learning_rate": null, "learning_rate_multiplier": null, "warmup_ratio": null, "weight_decay": null, "max_length": null, "lora_rank": 1, "patience": 100, "refit": null}, "search": null, "metadata": null}','{"name": "pets", "task": "classification", "base": {"id": "tiny-bert", "revision": "4cb9f6920360d2c261523c2d2e0bf9a8e3adb990", "license": null, "on_hub": false}, "parent": null, "training_files": [{"id": "file-3fbe8cdfc6f7292bb54bcd24", "filename": "data.csv", "sha256": "89d71585a996403ea11f6780f52b8e8018c0d4fc24ddd9c76aa30577c2c4aafb"}], "validation_file": null, "columns": {"text": "text", "target": "label"}, "format": {"encoding": "ascii", "delimiter": ",", "header": true, "sheet": null, "key": null, "label_separator": null, "decimal": null}, "labels": ["10", "<b>2</b>|", "apple", "zebra"], "tuning": "lora", "precision": "auto", "long_text": "window", "devices": 1, "search": null, "is_trial": false, "teacher": null, "unlabelled_file": null, "seed": 0, "recipe": {"n_epochs": 10, "max_steps": 150, "batch_size": 8, "learning_rate": 0.0006, "warmup_ratio": 0.06, "weight_decay": 0.01, "max_length": 512, "lora_rank": 1, "patience": 100, "refit": false}}','{"rows": {"read": 120, "used": 120, "skipped": 0, "training": 113, "validation": 7, "truncated": 0, "windowed": 0}, "format": {"encoding": "ascii", "delimiter": ",", "header": true, "sheet": null, "key": null, "label_separator": null, "decimal": null}, "columns": ["text", "label"], "labels": {"10": 30, "<b>2</b>|": 30, "apple": 30, "zebra": 30}, "target_range": null, "examples": [{"text": "stripes stripes 0", "target": "zebra"}, {"text": "fruit fruit 0", "target": "apple"}, {"text": "ten ten 0", "target": "10"}, {"text": "two two 0", "target": "<b>2</b>|"}, {"text": "stripes stripes 1", "target": "zebra"}], "duplicates": 0, "conflicts": 0, "overlap": 0, "input_tokens": {"median": 5, "p95": 5, "max": 5, "total": 600}, "target_tokens": null, "estimated_seconds": null, "skipped": [], "warnings": []}','{"step": 12, "total_steps": 150, "seconds_left": 0.7}','{"precision": "int8", "device": "cpu"}',NULL,NULL,'worker-b747d6def8a285ef63f1e02b',1799087047,'{"step": 37, "setup": {"precision": "int8", "kernels": true, "threads": 1, "part_tokens": 768}, "created_at": 1799087023, "train_loss": 1.285204529762268, "file": "ftjob-7756da6adc7b1d40f58c01a7.1.37"}',0,0,'ea7b7ddce8d758ee148212758c351a9f836a64ea4baa0dfc4bbec6555b774531',NULL);
CREATE TABLE keys (
	serial INTEGER NOT NULL, 
	id VARCHAR NOT NULL, 
	created_at BIGINT NOT NULL, 
	name VARCHAR NOT NULL, 
	scope VARCHAR NOT NULL, 
	sha256 VARCHAR NOT NULL, 
	revoked BOOLEAN NOT NULL, 
	PRIMARY KEY (serial), 
	UNIQUE (id), 
	UNIQUE (sha256)
);
CREATE TABLE notices (
	serial INTEGER NOT NULL, 
	id VARCHAR NOT NULL, 
	created_at BIGINT NOT NULL, 
	type VARCHAR NOT NULL, 
	subject VARCHAR NOT NULL, 
	due_at BIGINT NOT NULL, 
	tries INTEGER NOT NULL, 
	delivered JSON NOT NULL, 
	PRIMARY KEY (serial), 
	UNIQUE (id)
);
INSERT INTO "notices" VALUES(1,'evt-181fc3c2e4b678ec0e6d7e12',1799087015,'fine_tuning.job.succeeded','ftjob-85675f5fbac11c70de608fb6',0,0,'[]');
CREATE TABLE "versions" (
	name VARCHAR NOT NULL, 
	number INTEGER NOT NULL, 
	job_id VARCHAR, 
	created_at BIGINT NOT NULL, 
	deleted BOOLEAN NOT NULL, 
	folder VARCHAR NOT NULL, 
	PRIMARY KEY (name, number), 
	FOREIGN KEY(job_id) REFERENCES jobs (id), 
	UNIQUE (job_id)
);
INSERT INTO "versions" VALUES('pets',1,'ftjob-85675f5fbac11c70de608fb6',1799087015,0,'ftjob-85675f5fbac11c70de608fb6.1');
CREATE INDEX ix_jobs_status ON jobs (status);
CREATE INDEX ix_events_job_id ON events (job_id);
CREATE INDEX ix_jobs_request_hash ON jobs (request_hash);
CREATE INDEX ix_jobs_idempotency_key ON jobs (idempotency_key);
COMMIT;
