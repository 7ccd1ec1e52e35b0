//! The table and the chart.

use std::fmt::Write;
use std::time::Duration;

use crate::trial::{Client, Outcome, Workload};

/// One workload on one network: each client's outcome in each round.
pub(crate) struct Contest {
    pub(crate) work: Workload,
    pub(crate) network: &'static str,
    pub(crate) round_trip: Duration,
    pub(crate) entries: Vec<(Client, Vec<Outcome>)>,
}

/// The median, between the ends of its 95% confidence interval. With few values, those are the least and the greatest.
pub(crate) fn spread(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    let count = values.len() as f64;
    let outside = (count / 2.0 - 0.98 * count.sqrt() - 0.5) as usize;
    [values[outside], values[values.len() / 2], values[values.len() - 1 - outside]]
}

/// About three significant digits.
pub(crate) fn short(value: f64) -> String {
    format!("{value:.*}", [100.0, 10.0].iter().filter(|limit| value < **limit).count())
}

impl Contest {
    /// Grants per second; with a hold time, gaps per second.
    fn speed(&self, outcome: &Outcome) -> f64 {
        if self.work.hold_ms > 0 { 1e3 / outcome.p50 } else { outcome.per_second }
    }

    fn of(&self, wanted: Client) -> &[Outcome] {
        &self.entries.iter().find(|(client, _)| *client == wanted).unwrap().1
    }

    /// The speed of `one` over that of `other`, taken round by round.
    fn ratio(&self, one: Client, other: Client) -> [f64; 3] {
        spread(self.of(one).iter().zip(self.of(other)).map(|(one, other)| self.speed(one) / self.speed(other)))
    }
}

pub(crate) fn tables(contests: &[Contest]) -> String {
    let mut text = String::new();
    for group in contests.chunk_by(|a, b| a.work.name == b.work.name) {
        let _ = writeln!(text, "### {}\n", group[0].work.name);
        text += "| network | client | grants/s | × Curator | zklock × this | p50 ms | p99 ms | requests | round trips | CPU µs | most nodes |\n";
        text += "|---|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|\n";
        for contest in group {
            for (index, (client, outcomes)) in contest.entries.iter().enumerate() {
                let median = |field: fn(&Outcome) -> f64| spread(outcomes.iter().map(field))[1];
                let range =
                    |[low, median, high]: [f64; 3]| format!("{} ({}–{})", short(median), short(low), short(high));
                let proxied = |value: f64| outcomes[0].requests.map_or(String::new(), |_| short(value));
                let cycle = match contest.work.hold_ms {
                    0 => contest.work.paths.min(contest.work.tasks) as f64 / median(|outcome| outcome.per_second),
                    _ => median(|outcome| outcome.p50) / 1e3,
                };
                let cells = [
                    if index == 0 { contest.network.into() } else { String::new() },
                    client.name().into(),
                    range(spread(outcomes.iter().map(|outcome| outcome.per_second))),
                    if *client == Client::Curator {
                        "1".into()
                    } else {
                        range(contest.ratio(*client, Client::Curator))
                    },
                    if *client == Client::Zklock { "1".into() } else { range(contest.ratio(Client::Zklock, *client)) },
                    short(median(|outcome| outcome.p50)),
                    short(median(|outcome| outcome.p99)),
                    proxied(median(|outcome| outcome.requests.unwrap_or_default())),
                    proxied(cycle / contest.round_trip.as_secs_f64()),
                    short(median(|outcome| outcome.cpu_micros)),
                    outcomes
                        .iter()
                        .filter_map(|outcome| outcome.most_nodes)
                        .max()
                        .map(|most| most.to_string())
                        .unwrap_or_default(),
                ];
                let _ = writeln!(text, "| {} |", cells.join(" | "));
            }
        }
        text += "\n";
    }
    text
}

/// A panel per workload and network, with a bar per client. Each panel has its own scale.
pub(crate) fn chart(contests: &[Contest], networks: &[&str]) -> String {
    let (mut body, mut height) = (String::new(), 30);
    for group in contests.chunk_by(|a, b| a.work.name == b.work.name) {
        for contest in group {
            let Some(column) = networks.iter().position(|network| *network == contest.network) else { continue };
            let (left, title) = (10 + 430 * column, format!("{}, {}", contest.work.name, contest.network));
            let _ = write!(body, r#"<text x="{left}" y="{}" font-weight="bold">{title}</text>"#, height + 18);
            let ratios: Vec<_> = contest
                .entries
                .iter()
                .map(|(client, _)| (client, contest.ratio(*client, Client::Curator)[1]))
                .collect();
            let longest = spread(ratios.iter().map(|(_, ratio)| *ratio))[2];
            for (row, (client, ratio)) in ratios.into_iter().enumerate() {
                let (x, y, width) = (left + 115, height + 36 + 16 * row, 240.0 * ratio / longest);
                let fill = if *client == Client::Zklock { "#1f6feb" } else { "#9aa4af" };
                let _ = writeln!(
                    body,
                    r#"<text x="{left}" y="{y}">{}</text><rect x="{x}" y="{}" width="{width:.0}" height="12" fill="{fill}"/><text x="{:.0}" y="{y}">{}×</text>"#,
                    client.name(),
                    y - 10,
                    x as f64 + width + 5.0,
                    short(ratio),
                );
            }
        }
        height += 30 + 16 * group[0].entries.len();
    }
    let (width, height) = (430 * networks.len(), height + 10);
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/><text x="10" y="20" font-size="14">Speed relative to Curator (longer is faster)</text>
{body}</svg>
"#
    )
}
