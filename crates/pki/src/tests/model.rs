//! Holds the verifier to a model of federation that knows nothing of certificates.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, LazyLock},
};

use proptest::{
    collection::{btree_map, btree_set},
    option,
    prelude::*,
    test_runner::RngSeed,
};

use super::*;

const NAMESPACES: [&str; 3] = ["shop", "bank", "lab"];
const DOMAINS: usize = 3;
/// One more than there are domains: a successor, or a CA that nobody knows.
const CAS: usize = 4;

static STORED_CAS: LazyLock<Vec<Vec<u8>>> =
    LazyLock::new(|| (0..CAS).map(|ca| authority(&domain(ca)).to_stored()).collect());

/// For each domain, the CAs and the namespaces that count for it.
type Rules = BTreeMap<usize, (BTreeSet<usize>, BTreeSet<usize>)>;

/// A leaf that any CA may sign for any domain. With no namespace it is a plane's.
#[derive(Debug, Clone, Copy)]
struct Claim {
    signer: usize,
    domain: usize,
    namespace: Option<usize>,
}

fn model_accepts(rules: &Rules, claim: Claim) -> bool {
    rules.get(&claim.domain).is_some_and(|(cas, namespaces)| {
        cas.contains(&claim.signer)
            && claim.namespace.is_none_or(|namespace| namespaces.contains(&namespace))
    })
}

fn domain(index: usize) -> String {
    format!("d{index}.borough")
}

fn ca(index: usize) -> Authority {
    Authority::from_stored(&STORED_CAS[index]).unwrap()
}

fn trust(rules: &Rules) -> Trust {
    rules.iter().fold(Trust::default(), |trust, (&name, (cas, namespaces))| {
        let roots: Vec<_> = cas.iter().flat_map(|&index| ca(index).roots()).collect();
        let namespaces = namespaces.iter().map(|&index| NAMESPACES[index].parse().unwrap());
        trust.with_domain(domain(name).parse().unwrap(), &roots, namespaces).unwrap()
    })
}

/// The signer sends every root along, in the hope that one is taken for an issuer.
fn signed(claim: Claim) -> Vec<CertificateDer<'static>> {
    let signer = renamed(&ca(claim.signer), &domain(claim.domain));
    let subject = match claim.namespace {
        Some(index) => pod(NAMESPACES[index], "web", "u1"),
        None => Subject::Plane { dns_names: vec![] },
    };
    chain(&signer, &subject)
        .into_iter()
        .chain((0..CAS).flat_map(|index| ca(index).roots()))
        .collect()
}

fn rules() -> impl Strategy<Value = Rules> {
    let rule = (btree_set(0..CAS, 1..=3), btree_set(0..NAMESPACES.len(), 0..=3));
    btree_map(0..DOMAINS, rule, 0..=DOMAINS)
}

fn claims() -> impl Strategy<Value = Claim> {
    (0..CAS, 0..DOMAINS, option::weighted(0.8, 0..NAMESPACES.len()))
        .prop_map(|(signer, domain, namespace)| Claim { signer, domain, namespace })
}

fn sides() -> impl Strategy<Value = Side> {
    prop_oneof![Just(Side::Client), Just(Side::Server)]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 400, ..Default::default() })]

    #[test]
    fn a_chain_is_accepted_exactly_when_the_model_says_so(rules in rules(), claim in claims(), side in sides()) {
        let verdict = trust(&rules).verify(&signed(claim), side, SystemTime::now());
        prop_assert_eq!(verdict.is_ok(), model_accepts(&rules, claim), "{:?}", verdict);
    }

    #[test]
    fn an_open_connection_holds_exactly_while_the_model_would_accept_it(
        mut before in rules(), after in rules(), claim in claims(), side in sides(),
    ) {
        let (cas, namespaces) = before.entry(claim.domain).or_default();
        cas.insert(claim.signer);
        namespaces.extend(claim.namespace);
        let under = Arc::new(trust(&before));
let chain = signed(claim);
let at = SystemTime::now();
        let open = Verified { peer: under.verify(&chain, side, at).unwrap(), chain, side, at, under };
        prop_assert_eq!(open.holds_under(&trust(&after)).is_ok(), model_accepts(&after, claim));
    }
}
