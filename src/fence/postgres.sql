DO $$
DECLARE tables oid[]; other record; given record;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('zklock'), 1);
    tables := ARRAY(SELECT oid FROM pg_class WHERE relname = 'zklock_fences' AND relkind = 'r');
    /* A table may stay outside `public` while no other schema needs it, and so could lose it with that one. */
    IF tables = '{}' AND has_schema_privilege(to_regnamespace('public'), 'CREATE') IS NOT TRUE THEN
        CREATE TABLE zklock_fences (resource text PRIMARY KEY, token bigint NOT NULL);
        RETURN;
    ELSIF tables = ARRAY[to_regclass('zklock_fences')::oid] AND to_regclass('public.zklock_fences') IS NULL THEN
        RETURN;
    ELSIF to_regclass('public.zklock_fences') IS NULL THEN
        CREATE TABLE public.zklock_fences (resource text PRIMARY KEY, token bigint NOT NULL);
    END IF;
    /* Any other table gives up its tokens, and whoever could use it gets a view in its place. */
    FOR other IN
        SELECT format('%s.zklock_fences', relnamespace::regnamespace) AS name,
            coalesce(relacl, acldefault('r', relowner)) AS rights
        FROM pg_class WHERE oid = ANY (tables) AND relnamespace <> 'public'::regnamespace
    LOOP
        EXECUTE format('LOCK %1$s; INSERT INTO public.zklock_fences AS fence SELECT resource, token FROM %1$s
            ON CONFLICT (resource) DO UPDATE SET token = greatest(fence.token, excluded.token)', other.name);
        EXECUTE format('DROP TABLE %s', other.name);
        EXECUTE format('CREATE VIEW %s AS SELECT resource, token FROM public.zklock_fences', other.name);
        FOR given IN SELECT * FROM aclexplode(other.rights) WHERE privilege_type IN ('SELECT', 'INSERT', 'UPDATE') LOOP
            EXECUTE format('GRANT %s ON %s TO %s', given.privilege_type, other.name,
                CASE given.grantee WHEN 0 THEN 'PUBLIC' ELSE given.grantee::regrole::text END);
        END LOOP;
    END LOOP;
    /* The view also keeps an earlier release from making a second table there. */
    IF has_schema_privilege(current_schema, 'CREATE') AND to_regclass(quote_ident(current_schema) || '.zklock_fences') IS NULL THEN
        CREATE VIEW zklock_fences AS SELECT resource, token FROM public.zklock_fences;
    END IF;
    PERFORM FROM zklock_fences LIMIT 0;
EXCEPTION WHEN insufficient_privilege THEN
    RAISE insufficient_privilege USING MESSAGE = format(
        '%s; a database has one fence, so have a superuser run this statement, and then run: GRANT SELECT, INSERT, UPDATE ON public.zklock_fences TO %I',
        SQLERRM, current_user);
END $$
