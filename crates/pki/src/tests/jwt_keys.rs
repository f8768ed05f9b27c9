//! The life of the CA's JWT keys.

use super::*;
use crate::jwt::{Audiences, JwtKey, MAX_JWT_KEYS};

const MINUTE: Duration = Duration::from_secs(60);
const DAY: Duration = HOUR.saturating_mul(24);
const ROTATE: AdminCommand = AdminCommand::RotateJwtKey { force: false };
const FORCE: AdminCommand = AdminCommand::RotateJwtKey { force: true };

fn started() -> (Authority, JwtKey, SystemTime) {
    let now = SystemTime::now();
    let ca = settled(authority("a.borough"), &[], now);
    let key = ca.jwt_keys().remove(0);
    (ca, key, now)
}

/// The ID of the key that signs a token now.
fn signer(ca: &Authority) -> Result<String, IssueError> {
    let id = "spiffe://a.borough/ns/shop/sa/web".parse().unwrap();
    let audiences = Audiences::new(vec!["vault".into()]).unwrap();
    Ok(ca.issue_jwt(&settings().issuer_of_jwts(), &id, &audiences, SystemTime::now())?.key_id)
}

fn forced(ca: &Authority, now: SystemTime) -> Authority {
    settled(ordered(ca, FORCE, now).unwrap(), &[], now + Duration::from_secs(10))
}

fn restore(backup: &Authority) -> AdminCommand {
    AdminCommand::Restore { ca: String::from_utf8(backup.to_stored()).unwrap(), replace: true }
}

/// What a release without JWT keys stores when it has opened `ca`.
fn without_jwt_keys(ca: &Authority) -> Authority {
    let mut document = document(ca);
    document.as_object_mut().unwrap().remove("jwtKeys");
    Authority::from_stored(document.to_string().as_bytes()).unwrap()
}

fn hosted() -> Settings {
    Settings { jwt_issuer: "https://id.example.test".parse().ok(), ..settings() }
}

fn with_copy_written(ca: &Authority, now: SystemTime) -> Authority {
    let key_ids = ca.jwt_keys().iter().map(|key| key.id().to_owned()).collect();
    ordered(ca, AdminCommand::NoteHostedCopy { issuer: hosted().issuer_of_jwts(), key_ids }, now)
        .unwrap()
}

fn settled_while_hosted(mut ca: Authority, now: SystemTime) -> Authority {
    while let Some((next, _)) = ca.advance(&hosted(), None, Some(&[]), now).unwrap() {
        ca = Authority::from_stored(&next.to_stored()).unwrap();
    }
    ca
}

fn complaints(ca: &Authority, settings: &Settings, now: SystemTime) -> String {
    ca.concerns(settings, now).into_iter().map(|concern| concern.detail).collect()
}

#[test]
fn an_upgrade_adds_a_jwt_key_and_changes_nothing_that_the_last_release_reads() {
    let (ca, _, now) = started();
    let released = without_jwt_keys(&ca);
    assert!(matches!(signer(&released), Err(IssueError::NoJwtKey)));
    let upgraded = settled(released.clone(), &[], now);
    assert!(signer(&upgraded).is_ok());
    assert!(document(&upgraded)["version"] == 2);
    assert!(without_jwt_keys(&upgraded).to_stored() == released.to_stored());
}

#[test]
fn a_damaged_jwt_key_is_refused_and_not_quoted() {
    let mut document = document(&started().0);
    let key = document["jwtKeys"]["signing"].as_str().unwrap().replacen("MI", "AA", 1);
    document["jwtKeys"]["signing"] = key.into();
    let error = Authority::from_stored(document.to_string().as_bytes()).err().unwrap();
    assert!(matches!(error, StoredCaError::Malformed { .. }));
}

#[test]
fn a_successor_is_published_a_day_before_it_signs_and_the_old_key_outlasts_its_tokens() {
    let (ca, old, now) = started();
    let published = ordered(&ca, ROTATE, now).unwrap();
    let new = published.jwt_keys().remove(1);
    assert_eq!(ordered(&published, ROTATE, now).unwrap().jwt_keys(), [old.clone(), new.clone()]);
    assert_eq!(signer(&settled(published.clone(), &[], now + DAY - MINUTE)).unwrap(), old.id());

    let used = settled(published.clone(), &[], now + DAY);
    assert_eq!(signer(&used).unwrap(), new.id());
    assert!(
        !document(&used).to_string().contains(&document(&ca)["jwtKeys"]["signing"].to_string())
    );
    assert!(settled(used.clone(), &[], now + DAY + 9 * MINUTE).jwt_keys().contains(&old));

    let done = settled(used, &[], now + DAY + 10 * MINUTE);
    assert_eq!((done.jwt_keys(), done.roots()), (vec![new], ca.roots()));
    assert!([&ca, &published, &done].map(|ca| ca.root_set().sequence).is_sorted_by(|a, b| a < b));
}

#[test]
fn a_new_root_brings_a_new_jwt_key_which_forcing_the_root_does_not_hurry() {
    let (ca, old, now) = started();
    let rotate = AdminCommand::Rotate { force: true, own_root: false };
    let rotated = settled(ordered(&ca, rotate, now).unwrap(), &[], now + HOUR);
    assert_eq!((signer(&rotated).unwrap().as_str(), rotated.jwt_keys().len()), (old.id(), 2));
    assert_ne!(signer(&settled(rotated, &[], now + DAY)).unwrap(), old.id());
    assert_eq!(ordered(&ca, AdminCommand::RotateIssuer, now).unwrap().jwt_keys(), [old]);
}

#[test]
fn a_ca_that_follows_a_secret_has_a_jwt_key_of_its_own_to_rotate() {
    let now = SystemTime::now();
    let domain = settings().trust_domain;
    let certificate = include_str!("corporate/p256.crt");
    let key = include_str!("corporate/p256.sec1.key");
    let followed = Intermediate::read(certificate, key, &domain, now).unwrap();
    let ca = settled(Authority::with_intermediate(domain, &followed), &[], now);
    let following = Settings { issuer_secret: "issuer".parse().ok(), ..settings() };
    let rotating = ROTATE.carry_out("id", Some(&ca), true, &following, now).unwrap();
    assert_eq!([ca.jwt_keys().len(), rotating.jwt_keys().len()], [1, 2]);
}

#[test]
fn forced_rotations_wait_once_the_bundle_is_full() {
    let (mut ca, first, now) = started();
    for _ in 0..2 * MAX_JWT_KEYS {
        ca = forced(&ca, now);
    }
    assert!(ca.jwt_keys().len() == MAX_JWT_KEYS && ca.jwt_keys().contains(&first));
    assert_eq!(settled(ca, &[], now + HOUR).jwt_keys().len(), 2);
}

#[test]
fn a_compromise_drops_every_jwt_key_at_once() {
    let (ca, _, now) = started();
    let before = ordered(&forced(&ca, now), ROTATE, now).unwrap();
    let after = ordered(&before, AdminCommand::Compromised, now).unwrap();
    let [key] = &after.jwt_keys()[..] else { panic!("not one key") };
    assert!(before.jwt_keys().len() == 3 && !before.jwt_keys().contains(key));
}

#[test]
fn a_restore_brings_the_backups_jwt_keys_to_a_plane_that_has_none_of_them_or_earlier_ones() {
    let (earlier, _, now) = started();
    let backup = forced(&earlier, now + HOUR);
    for plane in [earlier, started().0] {
        let restored = ordered(&plane, restore(&backup), now + HOUR).unwrap();
        assert_eq!(restored.jwt_keys(), backup.jwt_keys());
    }
}

#[test]
fn a_restore_brings_back_no_jwt_key_that_was_retired_since() {
    let (backup, old, now) = started();
    let later = settled(forced(&backup, now + HOUR), &[], now + 2 * HOUR);
    let restored = ordered(&later, restore(&backup), now + 2 * HOUR).unwrap();
    assert_eq!(restored.jwt_keys(), later.jwt_keys());
    assert!(!restored.jwt_keys().contains(&old));
    assert!(complaints(&restored, &settings(), now).contains("lacks the JWT key in use"));
}

#[test]
fn a_backup_without_jwt_keys_keeps_those_of_its_own_ca_and_of_no_other() {
    let (ca, key, now) = started();
    let backup = without_jwt_keys(&ca);
    assert_eq!(ordered(&ca, restore(&backup), now).unwrap().jwt_keys(), [key]);
    let (other, others_key, _) = started();
    assert_ne!(signer(&ordered(&other, restore(&backup), now).unwrap()).unwrap(), others_key.id());
}

#[test]
fn a_backup_is_outdated_once_a_jwt_key_that_it_lacks_signs() {
    let (ca, _, now) = started();
    let ca = ordered(&ca, AdminCommand::NoteBackup { root: ca.signing_root() }, now).unwrap();
    assert_eq!(complaints(&ordered(&ca, ROTATE, now).unwrap(), &settings(), now), "");
    assert!(complaints(&forced(&ca, now), &settings(), now).contains("lacks the JWT key in use"));
}

#[test]
fn a_backup_from_before_jwt_keys_is_outdated_once_they_are_hosted() {
    let (ca, _, now) = started();
    let ca = ordered(&ca, AdminCommand::NoteBackup { root: ca.signing_root() }, now).unwrap();
    let upgraded = settled(without_jwt_keys(&ca), &[], now);
    assert_eq!(complaints(&upgraded, &settings(), now), "");
    let hosting = with_copy_written(&upgraded, now);
    assert!(complaints(&hosting, &hosted(), now).contains("backup lacks the JWT key in use"));
}

#[test]
fn a_key_that_signs_with_no_notice_is_a_concern_for_a_day_though_no_copy_is_known() {
    let (ca, _, start) = started();
    let now = start + 2 * DAY;
    assert_eq!(complaints(&ca, &hosted(), now), "");
    let after_rollback =
        settled_while_hosted(without_jwt_keys(&with_copy_written(&ca, start)), now);
    let compromised = ordered(&ca, AdminCommand::Compromised, now).unwrap();
    for ca in [after_rollback, compromised, forced(&ca, now)] {
        assert!(complaints(&ca, &hosted(), now + MINUTE).contains("any copy at"));
        assert_eq!(complaints(&ca, &hosted(), now + DAY), "");
        assert_eq!(complaints(&ca, &settings(), now), "");
    }
}

#[test]
fn a_successor_waits_for_the_hosted_copy() {
    let (ca, old, now) = started();
    let ca = with_copy_written(&ca, now);
    assert_eq!(complaints(&ca, &hosted(), now), "");

    let later = now + 30 * DAY;
    let waiting = settled_while_hosted(ordered(&ca, ROTATE, now).unwrap(), later);
    assert_eq!(signer(&waiting).unwrap(), old.id());
    assert!(complaints(&waiting, &hosted(), later).contains("lacks the next JWT key"));

    let written = with_copy_written(&with_copy_written(&waiting, later), later + 2 * HOUR);
    let signer_at = |time| signer(&settled_while_hosted(written.clone(), time)).unwrap();
    assert_eq!(complaints(&written, &hosted(), later), "");
    assert_eq!(signer_at(later + DAY - MINUTE), old.id());
    assert_ne!(signer_at(later + DAY), old.id());
}

#[test]
fn a_hosted_copy_that_is_outdated_is_a_concern() {
    let (ca, _, now) = started();
    let unnoted = ordered(&ca, ROTATE, now).unwrap();
    assert!(complaints(&unnoted, &hosted(), now).contains("any copy at https://id.example.test"));

    let ca = with_copy_written(&ca, now);
    let hurried = settled_while_hosted(ordered(&ca, FORCE, now).unwrap(), now + MINUTE);
    assert!(complaints(&hurried, &hosted(), now).contains("refuse every token"));
    let compromised = ordered(&ca, AdminCommand::Compromised, now).unwrap();
    assert!(complaints(&compromised, &hosted(), now).contains("withdrawn"));
    assert_eq!(complaints(&compromised, &settings(), now), "", "it is another issuer's copy");
}
