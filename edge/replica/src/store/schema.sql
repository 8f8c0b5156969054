-- Every `data` column starts with a checksum of the rest and of the row's key.

-- Small things by name: grants, tokens, documents, and each subscription's scope and kinds.
CREATE TABLE entries (
    shelf INTEGER NOT NULL,
    name BLOB NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (shelf, name)
);

CREATE TABLE subscriptions (
    id INTEGER PRIMARY KEY,
    data BLOB NOT NULL
);

-- The objects' bytes. The other tables point here, so they stay small and an update writes an object once.
CREATE TABLE records (
    id INTEGER PRIMARY KEY,
    data BLOB NOT NULL
);

-- A row is part of its subscription from the event `born` up to, but not including, the event `died`.
CREATE TABLE objects (
    subscription INTEGER NOT NULL,
    key BLOB NOT NULL,
    born INTEGER NOT NULL,
    died INTEGER NOT NULL,
    hash INTEGER NOT NULL,
    uid INTEGER NOT NULL,
    size INTEGER NOT NULL,
    record INTEGER NOT NULL,
    PRIMARY KEY (subscription, key, born)
) WITHOUT ROWID;

CREATE TABLE events (
    subscription INTEGER NOT NULL,
    seq INTEGER NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (subscription, seq)
) WITHOUT ROWID;

-- Objects of a sync that has not been committed. They outlast a connection.
CREATE TABLE staged (
    subscription INTEGER NOT NULL,
    key BLOB NOT NULL,
    version INTEGER NOT NULL,
    hash INTEGER NOT NULL,
    uid INTEGER NOT NULL,
    size INTEGER NOT NULL,
    record INTEGER NOT NULL,
    PRIMARY KEY (subscription, key)
) WITHOUT ROWID;

CREATE INDEX staged_by_version ON staged (subscription, version);
