use std::sync::Arc;

use borough_config::MAX_REVOCATIONS;

use super::*;

const DAY: Duration = HOUR.saturating_mul(24);
const ROTATE: AdminCommand = AdminCommand::Rotate { force: false, own_root: false };
const FORCE: AdminCommand = AdminCommand::Rotate { force: true, own_root: false };

/// Holds the roots of `holds`, and has a certificate from `certified`.
fn ack(holds: &Authority, certified: &Authority) -> Option<TrustAck> {
    let roots = holds.roots().iter().map(|root| Fingerprint::of(root)).collect();
    Some(TrustAck { roots, signed_under: Some(certified.signing_root()) })
}

fn proxy(ack: Option<TrustAck>) -> AckStatus {
    let namespace = "shop".parse().unwrap();
    let service_account = "web".parse().unwrap();
    AckStatus {
        party: Party::Proxy { namespace, service_account, pod_uid: "u1".parse().unwrap() },
        ack,
    }
}

fn peer(ack: Option<TrustAck>) -> AckStatus {
    AckStatus { party: Party::Peer { name: "bank".parse().unwrap() }, ack }
}

fn step(ca: &Authority) -> Option<Step> {
    ca.rotation(&settings()).map(|rotation| rotation.step)
}

/// A CA, the same with a new root published, and the time.
fn publishing() -> (Authority, Authority, SystemTime) {
    let now = SystemTime::now();
    let old = settled(authority("a.borough"), &[], now);
    (old.clone(), ordered(&old, ROTATE, now).unwrap(), now)
}

#[test]
fn a_root_is_used_once_all_hold_it_and_its_predecessor_retired_once_nobody_depends_on_it() {
    let (old, published, now) = publishing();
    let held_up = |ca: &Authority, witness: AckStatus, reason| {
        let acks = [witness];
        assert_eq!(settled(ca.clone(), &acks, now + HOUR).root_set(), ca.root_set());
        assert_eq!(ca.holdouts(&acks, now), [PendingAck { party: acks[0].party.clone(), reason }]);
        assert!(ca.advance(&settings(), None, None, now).unwrap().is_none());
    };
    for party in [proxy, peer] {
        held_up(&published, party(None), Reason::NotConnected);
        held_up(&published, party(ack(&old, &old)), Reason::LacksRoot);
    }
    assert_eq!(ordered(&published, ROTATE, now).unwrap().roots(), published.roots());

    let used = settled(published.clone(), &[proxy(ack(&published, &old))], now);
    assert_eq!((step(&used), used.roots().len()), (Some(Step::Retiring), 2));
    assert!(
        used.signing_root() != old.signing_root() && used.signing_issuer() != old.signing_issuer()
    );
    assert!(!document(&used).to_string().contains(&document(&old)["root"]["key"].to_string()));
    held_up(&used, proxy(ack(&used, &old)), Reason::OldCertificate);
    held_up(&used, proxy(None), Reason::NotConnected);
    held_up(&used, peer(ack(&old, &old)), Reason::LacksRoot);

    let done = settled(used.clone(), &[proxy(ack(&used, &used)), peer(ack(&used, &old))], now);
    assert_eq!((step(&done), done.roots()), (None, used.roots()[..1].to_vec()));
    assert!(!accepts(&trusting(&done, "shop"), &old, now));
    assert!([&old, &published, &done].map(|ca| ca.root_set().sequence).is_sorted_by(|a, b| a < b));
}

#[test]
fn an_absent_proxy_holds_each_step_for_a_leafs_life_and_an_absent_peer_until_expiry_nears() {
    let (old, published, now) = publishing();
    let after = |ca: &Authority, witness: AckStatus, time| settled(ca.clone(), &[witness], time);
    assert_eq!(step(&after(&published, proxy(None), now + DAY)), Some(Step::Publishing));
    let used = after(&published, proxy(None), now + DAY + HOUR);
    assert_eq!(step(&after(&used, proxy(None), now + 2 * DAY)), Some(Step::Retiring));
    assert_eq!(step(&after(&used, proxy(None), now + 3 * DAY)), None);

    assert_eq!(step(&after(&published, peer(None), now + 900 * DAY)), Some(Step::Publishing));
    assert!(published.concerns(&settings(), now + DAY)[0].remedy.contains("--force"));
    let used = after(&published, peer(None), now + 1000 * DAY);
    assert!(after(&used, peer(None), old.root_expiry() - HOUR).roots().contains(&old.roots()[0]));
    assert!(!after(&used, peer(None), old.root_expiry()).roots().contains(&old.roots()[0]));
}

#[test]
fn force_waits_ten_seconds_a_step() {
    let (_, published, now) = publishing();
    let wait = Duration::from_secs(10);
    let mut ca = ordered(&published, FORCE, now).unwrap();
    for (time, expected) in
        [(now, Some(Step::Publishing)), (now + wait, Some(Step::Retiring)), (now + 2 * wait, None)]
    {
        ca = settled(ca, &[peer(None), proxy(None)], time);
        assert_eq!(step(&ca), expected);
    }
}

#[test]
fn whoever_knows_a_root_from_up_to_four_rotations_ago_verifies_todays_leaves() {
    let mut ca = authority("a.borough");
    let now = SystemTime::now();
    let first = trusting(&ca, "shop");
    let expiry = ca.root_expiry();
    for rotations in 1..=5 {
        ca = settled(ordered(&ca, ROTATE, now + DAY).unwrap(), &[], now + DAY);
        assert_eq!(accepts(&first, &ca, now + DAY), rotations <= 4);
        assert!(!accepts(&first, &settled(ca.clone(), &[], expiry + HOUR), expiry + HOUR));
    }
}

#[test]
fn an_open_connection_outlives_a_retired_root_and_not_a_compromised_one() {
    let (old, published, now) = publishing();
    let trust =
        |ca: &Authority| ca.root_set().trust(ca.trust_domain(), ["shop".parse().unwrap()]).unwrap();
    let chain = chain(&old, &pod("shop", "web", "u1"));
    let side = Side::Client;
    let under = Arc::new(trust(&old));
    let open =
        Verified { peer: under.verify(&chain, side, now).unwrap(), chain, side, at: now, under };
    let retired = trust(&settled(published.clone(), &[], now));
    assert!(open.holds_under(&retired).is_ok() && open.would_pass(&retired, now).is_err());

    let fresh = ordered(&published, AdminCommand::Compromised, now).unwrap();
    assert!(open.holds_under(&trust(&fresh)).is_err());
    assert!(fresh.roots().len() == 1 && !accepts(&trust(&published), &fresh, now));
}

#[test]
fn issuer_and_root_are_replaced_with_a_third_of_their_life_left() {
    let (ca, _, now) = publishing();
    let changes = |days: u32| {
        let later = settled(ca.clone(), &[], now + days * DAY);
        (later.signing_issuer() != ca.signing_issuer(), later.signing_root() != ca.signing_root())
    };
    assert_eq!(
        [59, 61, 1216, 1217].map(changes),
        [(false, false), (true, false), (true, false), (true, true)]
    );

    let shorter =
        Settings { lifetimes: Lifetimes { root: 300 * DAY, ..Lifetimes::DEFAULT }, ..settings() };
    let change = ca.advance(&shorter, None, None, now + 201 * DAY).unwrap().unwrap().1;
    assert!(matches!(change, Change::Published(_)));
}

#[test]
fn an_issuer_from_a_clock_that_ran_ahead_is_replaced() {
    let (ca, _, now) = publishing();
    let ahead = settled(ca.clone(), &[], now + 100 * DAY);
    assert!(!accepts(&trusting(&ca, "shop"), &ahead, now));
    assert!(accepts(&trusting(&ca, "shop"), &settled(ahead, &[], now), now));
    let born_ahead = Authority::generate(settings().trust_domain, now + DAY).unwrap();
    assert!(accepts(&trusting(&born_ahead, "shop"), &settled(born_ahead, &[], now), now));
}

#[test]
fn a_ca_in_which_all_has_expired_says_so_and_is_repaired_by_an_order() {
    let (old, published, _) = publishing();
    let now = old.root_expiry() + DAY;
    for ca in [old, published] {
        let ca = settled(ca, &[], now);
        let [concern] = &ca.concerns(&settings(), now)[..] else { panic!("one concern") };
        assert!(
            concern.is_failure && concern.remedy.ends_with("borough ca rotate --plane shop/main")
        );
        assert!(matches!(
            ordered(&ca, AdminCommand::RotateIssuer, now),
            Err(CommandError::Expired)
        ));
        let repaired = settled(ordered(&ca, ROTATE, now).unwrap(), &[peer(None), proxy(None)], now);
        assert!(
            repaired.roots().len() == 1 && accepts(&trusting(&repaired, "shop"), &repaired, now)
        );
    }
}

#[test]
fn revocations_are_bounded_and_outlast_a_restore_and_a_compromise() {
    let (old, _, now) = publishing();
    let revocation = |index| format!("shop/sa/a{index}").parse().unwrap();
    let revoke = |ca: &Authority, index| {
        ordered(ca, AdminCommand::Revoke { revocation: revocation(index), pod: None }, now)
    };
    let full = (0..MAX_REVOCATIONS).fold(old.clone(), |ca, index| revoke(&ca, index).unwrap());
    assert!(revoke(&full, 0).is_ok() && matches!(revoke(&full, 999), Err(CommandError::TooMany)));
    assert!(matches!(
        ordered(&old, AdminCommand::Lift { revocation: revocation(0) }, now),
        Err(CommandError::NotRevoked(_))
    ));
    let restore = |replace| AdminCommand::Restore {
        ca: String::from_utf8(old.to_stored()).unwrap(),
        replace,
    };
    assert!(matches!(ordered(&full, restore(false), now), Err(CommandError::Occupied)));
    for order in [restore(true), AdminCommand::Compromised] {
        let after = ordered(&full, order, now).unwrap();
        assert!(
            after.revoked().eq(full.revoked())
                && after.root_set().sequence > full.root_set().sequence
        );
    }
}

#[test]
fn a_backup_is_outdated_by_a_new_root_and_not_by_a_new_issuer() {
    let (ca, _, now) = publishing();
    let ca = ordered(&ca, AdminCommand::NoteBackup { root: ca.signing_root() }, now).unwrap();
    let concerns = |order| {
        settled(ordered(&ca, order, now).unwrap(), &[], now).concerns(&settings(), now).len()
    };
    assert_eq!(
        [AdminCommand::RotateIssuer, ROTATE, AdminCommand::Compromised].map(concerns),
        [0, 1, 1]
    );
}

#[test]
fn a_restore_brings_back_no_disowned_line_no_expired_root_and_nothing_that_was_lifted() {
    let (first, _, now) = publishing();
    let revocation = "shop/sa/web".parse::<borough_config::Revocation>().unwrap();
    let backed_up =
        ordered(&first, AdminCommand::Revoke { revocation: revocation.clone(), pod: None }, now)
            .unwrap();
    let restore = || AdminCommand::Restore {
        ca: String::from_utf8(backed_up.to_stored()).unwrap(),
        replace: true,
    };
    let lifted = ordered(&backed_up, AdminCommand::Lift { revocation }, now).unwrap();
    let revoked = |over: &Authority| ordered(over, restore(), now).unwrap().revoked().count();
    assert_eq!([revoked(&lifted), revoked(&authority("a.borough"))], [0, 1]);

    let later = settled(ordered(&lifted, ROTATE, now + DAY).unwrap(), &[], now + DAY);
    assert!(matches!(
        ordered(&later, restore(), first.root_expiry()),
        Err(CommandError::ExpiredBackup)
    ));
    let fresh = ordered(&later, AdminCommand::Compromised, now).unwrap();
    assert!(matches!(ordered(&fresh, restore(), now), Err(CommandError::Disowned)));
}
