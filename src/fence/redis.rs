//! Redis commands that run only for the newest token.

use redis::aio::ConnectionLike;
use redis::{Arg, Cmd, FromRedisValue, RedisError, Value};

use crate::error::{Cause, Error, Source};
use crate::lock::FencingToken;

/// Lua's stack has room for a little under 8,000.
const MOST_ARGUMENTS: usize = 7000;

/// Tokens are compared as decimal text, because Lua's numbers hold only 53 bits. For the same reason, a
/// counter past that is read back as text.
const SCRIPT: &str = "
local memory = redis.pcall('INFO', 'memory')
if memory.err then return redis.error_reply('NOPERM the fence needs to run INFO; allow it with +info') end
local policy = memory:match('maxmemory_policy:(allkeys[%w-]*)')
if policy and not memory:find('%smaxmemory:0%s') then
  return redis.error_reply('ERR under maxmemory-policy ' .. policy .. ' Redis may evict the fence; set it to noeviction or a volatile policy')
end
local token, highest = ARGV[1], redis.call('GET', KEYS[1])
if highest and (#highest > #token or (#highest == #token and highest > token)) then return {highest, false} end
redis.call('SET', KEYS[1], token)
local reply, name = redis.call(unpack(ARGV, 2)), ARGV[2]:upper()
if type(reply) == 'number' and math.abs(reply) >= 2^53 then
  if name == 'HINCRBY' then reply = redis.call('HGET', ARGV[3], ARGV[4]) end
  if name:match('^INCR') or name:match('^DECR') then reply = redis.call('GET', ARGV[3]) end
end
return {token, reply}";

/// Runs `command` unless the key `fence` has seen a higher token, in one atomic step.
///
/// Use one `fence` key per lock, and send reads through it too: the first command of a new holder
/// is what shuts the old one out. The key must not be deleted, and a server that could evict it
/// is refused, for which the user needs the right to run `INFO`. The reply is in its
/// RESP2 form. On a cluster, the command's keys must share a hash tag with `fence`.
///
/// ```no_run
/// # async fn pay(guard: zklock::Guard, mut cache: redis::aio::MultiplexedConnection) -> Result<(), zklock::Error> {
/// let debit = redis::Cmd::decr("balance:42", 10);
/// let balance: i64 = zklock::fence::redis::run(&mut cache, "fence:42", guard.token(), &debit).await?;
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// [`Error::StaleToken`] if the command was refused, [`Error::UnknownOutcome`] if the connection
/// failed, [`Error::InvalidInput`] for a negative token or a command of no or over 7,000 words, and
/// [`Error::Other`] for an error from Redis or a reply that is not a `T`. It says if the command ran all the same. That
/// includes an integer of 2⁵³ or more from any command but an increment or decrement, since Lua would round it.
///
/// # Cancel safety
///
/// If the future is dropped, the outcome is unknown. The command is fenced all the same.
pub async fn run<T: FromRedisValue>(
    connection: &mut impl ConnectionLike,
    fence: &str,
    token: FencingToken,
    command: &Cmd,
) -> Result<T, Error> {
    if token.get() < 0 {
        return Err(Error::invalid(format!("fencing token {token}"), "no store hands out a negative one"));
    }
    if !(1..=MOST_ARGUMENTS).contains(&command.args_iter().len()) {
        return Err(Error::invalid("Redis command", format!("it must have from 1 to {MOST_ARGUMENTS} words")));
    }
    let mut eval = redis::cmd("EVAL");
    eval.arg(SCRIPT).arg(1).arg(fence).arg(token.get());
    for argument in command.args_iter() {
        let Arg::Simple(bytes) = argument else { return Err(Error::invalid("Redis command", "it has a cursor")) };
        eval.arg(bytes);
    }
    let failed = |error: RedisError| match error.is_io_error() {
        true => Error::UnknownOutcome { path: fence.into(), source: Some(Source::new(error)) },
        false => Error::failed(fence, "run a command behind", Cause::of(error)),
    };
    let (highest, reply): (i64, Value) = eval.query_async(connection).await.map_err(failed)?;
    super::admit(fence, token, highest)?;
    let ran = |cause: Cause| Error::failed(fence, "read the reply of a command behind", cause);
    if may_be_rounded(&reply) {
        return Err(ran("the command ran, but its reply has an integer of over 53 bits, which Lua rounds".into()));
    }
    T::from_redis_value(reply).map_err(|error| ran(Cause::new(format!("the command ran, but: {error}"), error)))
}

fn may_be_rounded(reply: &Value) -> bool {
    match reply {
        Value::Int(number) => number.unsigned_abs() >= 1 << 53,
        Value::Array(parts) => parts.iter().any(may_be_rounded),
        _ => false,
    }
}
