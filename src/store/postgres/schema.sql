-- What the PostgreSQL store keeps in a database. It can be run again, and over the table of any earlier release.
-- The schema is named because advisory locks span the database, whatever a role's search path is.
SELECT pg_advisory_xact_lock(hashtext('zklock'), 0);

-- A row's `holder` marks its path as held, for `ttl`. `doubted` is when that holder was first seen to lack the
-- advisory lock. The row of the empty path has the server's timeline for a token, and when that was first seen.
CREATE TABLE IF NOT EXISTS public.zklock_tokens (path text PRIMARY KEY, token bigint NOT NULL);
ALTER TABLE public.zklock_tokens
    ADD IF NOT EXISTS holder text, ADD IF NOT EXISTS ttl interval, ADD IF NOT EXISTS doubted timestamptz;

-- How many `seconds` must pass before `taker`, which has the advisory lock of `wanted`, may be granted it.
-- `keeper` is the server process that has that lock, `key`, if it is not this one. `noted` says that a wait has begun.
CREATE OR REPLACE FUNCTION public.zklock_delay(
    wanted text, taker text, span interval, keeper int, key bigint,
    OUT seconds float8, OUT promoted boolean, OUT noted boolean
) LANGUAGE plpgsql AS $$
DECLARE timeline bigint; note record; mark record; held_until timestamptz;
BEGIN
    IF (SELECT relpersistence FROM pg_class WHERE oid = 'public.zklock_tokens'::regclass) <> 'p' THEN
        RAISE 'a crash would empty the table of locks; run ALTER TABLE public.zklock_tokens SET LOGGED';
    END IF;
    BEGIN
        timeline := ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::bigint;
    EXCEPTION
        WHEN insufficient_privilege THEN RAISE;
        -- A server that shows no timeline, such as Aurora, may have been promoted whenever it has started.
        WHEN OTHERS THEN timeline := extract(epoch FROM pg_postmaster_start_time()) * 1000000;
    END;
    SELECT token, doubted INTO note FROM public.zklock_tokens WHERE path = '';
    noted := coalesce(note.token, 1) <> timeline OR (note.doubted > clock_timestamp()) IS TRUE;
    IF noted THEN
        INSERT INTO public.zklock_tokens (path, token, doubted) VALUES ('', timeline, clock_timestamp())
        ON CONFLICT (path) DO UPDATE SET token = timeline, doubted = excluded.doubted RETURNING token, doubted INTO note;
    END IF;
    SELECT holder, ttl, doubted INTO mark FROM public.zklock_tokens WHERE path = wanted FOR UPDATE;
    IF mark.holder <> taker THEN
        held_until := least(mark.doubted, clock_timestamp()) + mark.ttl;
        -- A statement that comes late, when its keeper has let go, may find the mark of a live holder.
        IF (mark.doubted <= clock_timestamp()) IS NOT TRUE AND (keeper IS NULL OR EXISTS (
            SELECT FROM pg_locks WHERE pid = keeper AND granted AND (classid::bigint << 32 | objid::bigint) = key
        )) THEN
            UPDATE public.zklock_tokens SET doubted = clock_timestamp() WHERE path = wanted;
            noted := true;
        END IF;
    END IF;
    seconds := extract(epoch FROM greatest(held_until, note.doubted + greatest(span, mark.ttl)) - clock_timestamp());
    seconds := greatest(seconds, 0);
    promoted := (held_until > clock_timestamp()) IS NOT TRUE;
END $$;
GRANT EXECUTE ON FUNCTION public.zklock_delay TO PUBLIC;

-- Earlier releases insert token 1 and no TTL. This has them wait too, and raises their tokens to the clock.
CREATE OR REPLACE FUNCTION public.zklock_hold_back() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE delay record;
BEGIN
    IF TG_OP = 'INSERT' AND NEW.token = 1 AND NEW.ttl IS NULL THEN
        delay := public.zklock_delay(NEW.path, '', '20 s', NULL, NULL);
        -- An error would undo the note. Without a row they find the lock busy, and ask again at once.
        IF delay.noted THEN RETURN NULL; END IF;
        IF delay.seconds > 0 THEN
            RAISE lock_not_available USING MESSAGE = 'zklock is waiting for an earlier hold to run out';
        END IF;
    END IF;
    NEW.token := greatest(NEW.token, (extract(epoch FROM clock_timestamp()) * 1000000)::bigint);
    RETURN NEW;
END $$;

CREATE OR REPLACE TRIGGER zklock_hold_back BEFORE INSERT OR UPDATE OF token ON public.zklock_tokens
FOR EACH ROW WHEN (NEW.path <> '') EXECUTE FUNCTION public.zklock_hold_back();
