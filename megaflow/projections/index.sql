-- The index's tables. A change to this file gives the index a new name, so it is built again and never migrated.
-- Times are Unix times.

CREATE TABLE IF NOT EXISTS positions (
    topic TEXT, partition INTEGER,
    next INTEGER NOT NULL,
    fingerprint INTEGER NOT NULL,  -- of the record before `next`, to tell this log from another under the same name
    PRIMARY KEY (topic, partition)
);

CREATE TABLE IF NOT EXISTS runs (
    run TEXT PRIMARY KEY, agent TEXT, model TEXT, queue TEXT, began REAL, ended REAL, paused TEXT, grading TEXT,
    in_queue REAL DEFAULT 0, in_start_up REAL DEFAULT 0, in_model REAL DEFAULT 0, in_action REAL DEFAULT 0,
    in_grading REAL DEFAULT 0
);

CREATE TABLE IF NOT EXISTS rollouts (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    run TEXT NOT NULL, "group" TEXT NOT NULL, task TEXT NOT NULL, sample INTEGER NOT NULL, retry INTEGER NOT NULL,
    place INTEGER NOT NULL,  -- the number of the first try of this sample
    is_latest INTEGER NOT NULL,  -- no retry has taken its place
    queue TEXT NOT NULL, request_offset INTEGER NOT NULL, origin TEXT,
    grading TEXT,  -- for a task with a repository
    status TEXT NOT NULL DEFAULT 'waiting',
    reward REAL, stop_reason TEXT, cause TEXT, error TEXT, steps INTEGER NOT NULL DEFAULT 0,
    cost REAL,  -- the dollars that are known, without idle time
    is_unpriced INTEGER NOT NULL DEFAULT 0,
    requested REAL, started REAL, ended REAL,
    -- The rest comes from the topic `rollouts`, which is read only for those who ask for timings.
    phase TEXT NOT NULL DEFAULT 'queue', since REAL,
    awaited TEXT DEFAULT 'queue', due TEXT DEFAULT 'start-up', action_step INTEGER, placed INTEGER,  -- its Clock
    course TEXT DEFAULT '',
    in_queue REAL DEFAULT 0, in_start_up REAL DEFAULT 0, in_model REAL DEFAULT 0, in_action REAL DEFAULT 0,
    in_grading REAL DEFAULT 0,
    partition INTEGER, first_offset INTEGER, last_offset INTEGER
);
CREATE INDEX IF NOT EXISTS in_order ON rollouts (run, place) WHERE is_latest;
CREATE INDEX IF NOT EXISTS by_status ON rollouts (run, status, place) WHERE is_latest;
CREATE INDEX IF NOT EXISTS by_task ON rollouts (run, task, "group", sample, retry);
CREATE INDEX IF NOT EXISTS scores ON rollouts (run, task, reward, status, is_latest) WHERE is_latest;
CREATE INDEX IF NOT EXISTS by_request ON rollouts (queue, request_offset);
CREATE INDEX IF NOT EXISTS waiting ON rollouts (queue, request_offset) WHERE status = 'waiting';
CREATE INDEX IF NOT EXISTS by_origin ON rollouts (origin) WHERE origin IS NOT NULL;

CREATE TABLE IF NOT EXISTS results (number INTEGER PRIMARY KEY, result TEXT NOT NULL);

CREATE TABLE IF NOT EXISTS minutes (
    run TEXT, minute INTEGER, ended INTEGER NOT NULL, failed INTEGER NOT NULL,
    PRIMARY KEY (run, minute)
);

-- The scheduler's settings, as the last slot that no quota limited showed them. The queue '' is all queues together.
CREATE TABLE IF NOT EXISTS limits (
    queue TEXT PRIMARY KEY,
    setting INTEGER,
    has_quota INTEGER,  -- null until a quota.set has been read
    is_sure INTEGER NOT NULL DEFAULT 0  -- the setting was read after one
);

-- Sums over `rollouts`, so that how a run stands takes no longer to say as it grows.
CREATE TABLE IF NOT EXISTS tallies (
    run TEXT, queue TEXT, is_latest INTEGER, status TEXT, cause TEXT,
    count INTEGER, reward REAL, steps INTEGER, cost REAL, unpriced INTEGER,
    PRIMARY KEY (run, queue, is_latest, status, cause)
) WITHOUT ROWID;

CREATE VIEW IF NOT EXISTS counted AS
SELECT 1 AS sign, run, queue, is_latest, status, cause, reward, steps, cost, is_unpriced FROM rollouts;

CREATE TRIGGER IF NOT EXISTS count INSTEAD OF INSERT ON counted BEGIN
    INSERT INTO tallies VALUES (
        new.run, new.queue, new.is_latest, new.status, ifnull(new.cause, ''), new.sign,
        new.sign * ifnull(new.reward, 0), new.sign * new.steps * (new.status NOT IN ('waiting', 'running')),
        new.sign * ifnull(new.cost, 0), new.sign * new.is_unpriced
    ) ON CONFLICT (run, queue, is_latest, status, cause) DO UPDATE SET
        count = count + excluded.count, reward = reward + excluded.reward, steps = steps + excluded.steps,
        cost = cost + excluded.cost, unpriced = unpriced + excluded.unpriced;
END;

CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON rollouts BEGIN
    INSERT INTO counted VALUES (1, new.run, new.queue, new.is_latest, new.status, NULL, 0, 0, 0, 0);
END;

CREATE TRIGGER IF NOT EXISTS changed AFTER UPDATE OF status, is_latest ON rollouts BEGIN
    INSERT INTO counted VALUES
        (-1, old.run, old.queue, old.is_latest, old.status, old.cause, old.reward, old.steps, old.cost, old.is_unpriced),
        (1, new.run, new.queue, new.is_latest, new.status, new.cause, new.reward, new.steps, new.cost, new.is_unpriced);
END;

CREATE TRIGGER IF NOT EXISTS dropped AFTER DELETE ON rollouts BEGIN
    INSERT INTO counted VALUES
        (-1, old.run, old.queue, old.is_latest, old.status, old.cause, old.reward, old.steps, old.cost, old.is_unpriced);
    DELETE FROM results WHERE number = old.number;
END;
