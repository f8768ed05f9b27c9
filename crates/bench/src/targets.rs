//! What Borough aims for, and whether a run met it.

use serde::Serialize;

use crate::{
    figures::{Figure::*, *},
    ratio::Ratio,
    results::{Results, rounded},
};

const PARSING: &[&str] = &[HAPROXY_HTTP, HAPROXY_H2, NGINX_HTTP];
const NOT_PARSING: &[&str] = &[HAPROXY_TCP, NGINX_STREAM];
const ALL: &[&str] = &[HAPROXY_TCP, HAPROXY_HTTP, HAPROXY_H2, NGINX_STREAM, NGINX_HTTP];
const HUNDRED: &str = SIZES[0].1;
const THOUSAND: &str = SIZES[1].1;
const TEN_THOUSAND: &str = SIZES[2].1;

/// How much worse than the released proxy's any figure of the path may be.
const MAX_REGRESSION: f64 = 0.1;

/// A figure, a subject, a bound and rivals. The subject's [`Ratio`] to the best rival must be no worse
/// than the bound, or else its median if there are no rivals.
type Target = (Figure, &'static str, f64, &'static [&'static str]);

const TARGETS: &[Target] = &[
    (Http1Rate, BOROUGH, 1.5, PARSING),
    (Http1Rate, BOROUGH, 1.1, NOT_PARSING),
    (Http1Rate, BOROUGH_TAPPED, 0.95, &[BOROUGH]),
    (Http1Rate, BOROUGH_ROUTED, 0.9, &[BOROUGH]),
    (Http2Rate, BOROUGH_ROUTED, 0.9, &[BOROUGH]),
    (Http2Rate, BOROUGH, 1.15, &[HAPROXY_H2]),
    (GrpcRate, BOROUGH, 1.15, &[HAPROXY_H2]),
    (CpuPerRequest, BOROUGH, 1.0, ALL),
    (Http2CpuPerRequest, BOROUGH, 1.0, ALL),
    (LatencyP50, BOROUGH, 1.0, ALL),
    (LatencyP99, BOROUGH, 1.0, ALL),
    (ConnectionRate, BOROUGH, 1.05, ALL),
    (Bulk, BOROUGH, 1.4, ALL),
    (IdleMemory, BOROUGH, 0.65, ALL),
    (CatalogMemory, MANY_SERVICES, 1.3, &[FEW_SERVICES]),
    (BusyMemory, BOROUGH, 1.3, ALL),
    (CertificateRate, BOROUGH, 2.0, &[CFSSL]),
    // A connection that costs a quarter more.
    (GoConnectionRate, LAUNCHED, 0.8, &[NOT_LAUNCHED]),
    // Plain TCP takes two round trips to its first answer, so this allows one more.
    (RoundTrips, COLD_TUNNEL, 1.5, &[PLAIN_TCP]),
    (RoundTrips, WARM_TUNNEL, 1.5, &[PLAIN_TCP]),
    (LinkBulk, WARM_TUNNEL, 0.8, &[PLAIN_TCP]),
    (ChainRate, BOROUGH, 1.2, PARSING),
    (Failover, ENDPOINT_REMOVED, 5.0, &[]),
    (Failover, APP_KILLED, 5.0, &[]),
    (Failover, POD_CUT_OFF, 5.0, &[]),
    (PlaneMemory, NO_PROXIES, 20.0, &[]),
    (PlaneMemory, THOUSAND, 70.0, &[]),
    (PlaneMemory, TEN_THOUSAND, 400.0, &[]),
    (PlaneCpu, THOUSAND, 10.0, &[HUNDRED]),
    (PlaneCpu, TEN_THOUSAND, 10.0, &[THOUSAND]),
    // A full core would pass the ratio above, whatever the plane needed.
    (PlaneCpu, TEN_THOUSAND, 900.0, &[]),
    (EndpointChange, THOUSAND, 250.0, &[]),
    (Stat, THOUSAND, 100.0, &[]),
    (Reconnect, THOUSAND, 10.0, &[]),
    (EndpointChange, TEN_THOUSAND, 250.0, &[]),
    (Stat, TEN_THOUSAND, 250.0, &[]),
    (Reconnect, TEN_THOUSAND, 10.0, &[]),
];

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Verdict {
    pub figure: Figure,
    pub subject: &'static str,
    pub target: String,
    /// A ratio, if the target is one.
    pub measured: f64,
    /// Of the ratio, if there were enough rounds.
    pub interval: Option<[f64; 2]>,
    pub is_met: bool,
}

/// Of the targets whose figures were measured.
pub fn judge(results: &Results) -> Vec<Verdict> {
    let of_path = results.0.keys().filter(|figure| figure.is_beside_peers());
    let targets = TARGETS.iter().copied().chain(of_path.flat_map(against_release));
    let verdicts = targets.filter_map(|target| judge_one(results, target));
    verdicts.chain(judge_open_connections(results)).collect()
}

fn against_release(figure: &Figure) -> [Target; 2] {
    let bound = if figure.is_more_better() { 1.0 - MAX_REGRESSION } else { 1.0 + MAX_REGRESSION };
    [(*figure, BOROUGH, bound, &[RELEASED]), (*figure, BOROUGH_TAPPED, bound, &[RELEASED_TAPPED])]
}

fn judge_one(results: &Results, (figure, subject, bound, rivals): Target) -> Option<Verdict> {
    let own = results.get(figure, subject)?;
    let (sign, relation) = if figure.is_more_better() { (1.0, "≥") } else { (-1.0, "≤") };
    let measured_rivals = rivals.iter().filter_map(|rival| results.get(figure, rival));
    let best = measured_rivals.max_by(|a, b| (sign * a.median).total_cmp(&(sign * b.median)));
    let (measured, interval, target) = match rivals {
        [] => (own.median, None, format!("{relation} {}", rounded(bound))),
        _ => {
            let Ratio { median, interval } = Ratio::of(own, best?);
            (median, interval, format!("{relation} {bound} × {}", best?.subject))
        }
    };
    let is_met = sign * measured >= sign * bound;
    Some(Verdict { figure, subject, target, measured, interval, is_met })
}

/// The launcher may cost nothing here but the run's noise, which is the spread of the turns without it.
fn judge_open_connections(results: &Results) -> Option<Verdict> {
    let with = results.get(GoRate, LAUNCHED)?;
    let without = results.get(GoRate, NOT_LAUNCHED)?;
    let bound = 1.0 - without.spread() / 100.0;
    let Ratio { median: measured, interval } = Ratio::of(with, without);
    let target = format!("≥ {bound:.2} × {NOT_LAUNCHED}");
    let is_met = measured >= bound;
    Some(Verdict { figure: GoRate, subject: LAUNCHED, target, measured, interval, is_met })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdicts(figure: Figure, samples: &[(&'static str, f64)]) -> Vec<(String, bool)> {
        let mut results = Results::default();
        samples.iter().for_each(|&(subject, value)| results.add(figure, subject, value));
        judge(&results).into_iter().map(|verdict| (verdict.target, verdict.is_met)).collect()
    }

    #[test]
    fn a_target_is_held_against_the_best_of_its_rivals_whichever_way_is_better() {
        let rates = [(BOROUGH, 30.0), (HAPROXY_H2, 19.0), (NGINX_HTTP, 9.0), (NGINX_STREAM, 28.0)];
        assert_eq!(
            verdicts(Http1Rate, &rates),
            [("≥ 1.5 × HAProxy h2".into(), true), ("≥ 1.1 × nginx stream".into(), false)]
        );
        for (own, is_met) in [(6.4, true), (6.6, false)] {
            let memory = [(BOROUGH, own), (HAPROXY_TCP, 20.0), (NGINX_HTTP, 10.0)];
            assert_eq!(verdicts(IdleMemory, &memory), [("≤ 0.65 × nginx http".into(), is_met)]);
        }
        assert_eq!(verdicts(Stat, &[(THOUSAND, 101.0)]), [("≤ 100".into(), false)]);
    }

    #[test]
    fn no_figure_may_be_a_tenth_worse_than_the_released_proxys() {
        for (figure, own, target, is_met) in [
            (Bulk, 91.0, "≥ 0.9 × Released", true),
            (Bulk, 89.0, "≥ 0.9 × Released", false),
            (LatencyP99, 109.0, "≤ 1.1 × Released", true),
            (LatencyP99, 111.0, "≤ 1.1 × Released", false),
        ] {
            let samples = [(BOROUGH, own), (RELEASED, 100.0)];
            assert_eq!(verdicts(figure, &samples), [(target.into(), is_met)]);
        }
        let tapped = [(BOROUGH_TAPPED, 89.0), (RELEASED_TAPPED, 100.0)];
        assert_eq!(verdicts(Http1Rate, &tapped), [("≥ 0.9 × Released, tapped".into(), false)]);
    }

    #[test]
    fn a_new_connection_over_the_link_may_take_one_round_trip_more_than_plain_tcp() {
        for (own, is_met) in [(3.0, true), (4.0, false)] {
            let samples = [(PLAIN_TCP, 2.0), (COLD_TUNNEL, own)];
            assert_eq!(verdicts(RoundTrips, &samples), [("≤ 1.5 × Plain TCP".into(), is_met)]);
        }
    }

    #[test]
    fn the_launcher_may_slow_open_connections_only_by_the_noise_of_the_run() {
        for (own, is_met) in [(91.0, true), (89.0, false)] {
            let rates = [
                (LAUNCHED, own * 0.9),
                (NOT_LAUNCHED, 90.0),
                (LAUNCHED, own * 1.1),
                (NOT_LAUNCHED, 110.0),
            ];
            assert_eq!(verdicts(GoRate, &rates), [("≥ 0.90 × No launcher".into(), is_met)]);
        }
    }
}
