//! The two ways to write a connection string, as libpq reads them. The client's own parser differs: it adds a
//! repeated host to the first, and cannot tell a default from a value that was given.

type Pairs = Vec<(String, String)>;

/// The keys and values in their order, or `None` if `text` is malformed.
pub(super) fn pairs(text: &str) -> Option<Pairs> {
    match text.strip_prefix("postgres://").or(text.strip_prefix("postgresql://")) {
        Some(rest) => url(rest),
        None => keywords(text),
    }
}

fn url(text: &str) -> Option<Pairs> {
    let (login, rest) = text.split_once('@').filter(|(login, _)| !login.contains('/')).unwrap_or(("", text));
    let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
    // In these two cases libpq would take a part of the password for a name, which errors then quote.
    if place.contains('@') || login.split_once('?').is_some_and(|(_, rest)| rest.contains('=')) {
        return None;
    }
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (servers, database) = place.split_once('/').unwrap_or((place, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = servers.split(',').map(host_and_port).collect::<Option<_>>()?;
    let (hosts, ports) = (hosts.join(","), ports.join(","));

    let mut pairs =
        vec![("user", user), ("password", password), ("host", &hosts), ("port", &ports), ("dbname", database)];
    pairs.retain(|(_, value)| !value.is_empty());
    for parameter in query.split_terminator('&') {
        pairs.push(match parameter.split_once('=').filter(|(_, value)| !value.contains('='))? {
            ("ssl", "true") => ("sslmode", "require"),
            pair => pair,
        });
    }
    pairs.into_iter().map(|(key, value)| Some((decode(key)?, decode(value)?))).collect()
}

fn host_and_port(server: &str) -> Option<(&str, &str)> {
    match server.strip_prefix('[') {
        Some(rest) => rest.split_once("]:").or(rest.strip_suffix(']').zip(Some(""))).filter(|(ip, _)| !ip.is_empty()),
        None => server.split_once(':').or(Some((server, ""))),
    }
}

fn decode(text: &str) -> Option<String> {
    let is_escape = |rest: &str| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    let decoded = percent_encoding::percent_decode_str(text).decode_utf8().ok()?;
    (text.split('%').skip(1).all(is_escape) && !decoded.contains('\0')).then(|| decoded.into())
}

fn keywords(mut text: &str) -> Option<Pairs> {
    let mut pairs = Vec::new();
    while !text.trim_ascii().is_empty() {
        let (key, rest) = text.split_once('=')?;
        let (mut rest, mut value) = (rest.trim_ascii_start().chars(), String::new());
        let quoted = rest.as_str().starts_with('\'') && rest.next().is_some();
        loop {
            match rest.next() {
                None if quoted => return None,
                None => break,
                Some('\\') => value.extend(rest.next()),
                Some('\'') if quoted => break,
                Some(c) if !quoted && c.is_ascii_whitespace() => break,
                Some(c) => value.push(c),
            }
        }
        pairs.push((key.trim_ascii().into(), value));
        text = rest.as_str();
    }
    Some(pairs)
}
