DO $$
DECLARE fence regclass; home text; other record; given record;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('zklock'), 1);
    FOR other IN
        SELECT oid::regclass AS id, format('%s.zklock_fences', relnamespace::regnamespace) AS name,
            coalesce(relacl, acldefault('r', relowner)) AS rights
        FROM pg_class WHERE relname = 'zklock_fences' AND relkind = 'r'
        ORDER BY relnamespace::regnamespace::text <> 'public', oid
    LOOP
        fence := coalesce(fence, other.id);
        CONTINUE WHEN fence = other.id;
        /* A second table gives its tokens to the first, and whoever could use it gets a view in its place. */
        EXECUTE format('LOCK %2$s; INSERT INTO %1$s AS fence SELECT resource, token FROM %2$s
            ON CONFLICT (resource) DO UPDATE SET token = greatest(fence.token, excluded.token)', fence, other.name);
        EXECUTE format('DROP TABLE %s', other.name);
        EXECUTE format('CREATE VIEW %s AS SELECT resource, token FROM %s', other.name, fence);
        FOR given IN SELECT * FROM aclexplode(other.rights) WHERE privilege_type IN ('SELECT', 'INSERT', 'UPDATE') LOOP
            EXECUTE format('GRANT %s ON %s TO %s', given.privilege_type, other.name,
                CASE given.grantee WHEN 0 THEN 'PUBLIC' ELSE given.grantee::regrole::text END);
        END LOOP;
    END LOOP;
    IF fence IS NULL THEN
        /* Other roles do not look in this role's own schema. */
        home := CASE WHEN current_schema = current_user AND has_schema_privilege(to_regnamespace('public'), 'CREATE')
            THEN 'public.' ELSE '' END;
        EXECUTE format('CREATE TABLE %szklock_fences (resource text PRIMARY KEY, token bigint NOT NULL)', home);
        fence := to_regclass(home || 'zklock_fences');
    END IF;
    IF to_regclass('zklock_fences') IS NULL THEN
        EXECUTE format('CREATE VIEW zklock_fences AS SELECT resource, token FROM %s', fence);
    END IF;
    PERFORM FROM zklock_fences LIMIT 0;
EXCEPTION WHEN insufficient_privilege THEN
    IF other.id <> fence THEN
        RAISE insufficient_privilege USING MESSAGE =
            format('%s; have a superuser run this, to merge %s into %s', SQLERRM, other.name, fence);
    ELSIF fence IS NOT NULL THEN
        RAISE insufficient_privilege USING MESSAGE = format(
            '%s; a database has one fence, so have its owner run: GRANT USAGE ON SCHEMA %s TO %I; GRANT SELECT, INSERT, UPDATE ON %s TO %3$I',
            SQLERRM, (SELECT relnamespace::regnamespace FROM pg_class WHERE oid = fence), current_user, other.name);
    END IF;
    RAISE;
END $$
