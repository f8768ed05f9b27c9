//! Editing a list of fields.

use super::peer::*;
use crate::Field;

#[test]
fn a_pseudo_header_that_is_set_stays_ahead_of_the_other_fields() {
    let mut head = fields(&[(":path", "/old"), (":method", "GET"), ("a", "1")]);
    head.set(":path", "/new/longer").unwrap();
    assert_eq!(head, fields(&[(":method", "GET"), (":path", "/new/longer"), ("a", "1")]));
}

#[test]
fn setting_replaces_every_field_of_the_name_and_adding_keeps_them() {
    let mut head = fields(&[("a", "1"), ("b", "2"), ("a", "3")]);
    head.set("a", "4").unwrap();
    head.add("b", "5").unwrap();
    assert_eq!(head, fields(&[("b", "2"), ("a", "4"), ("b", "5")]));
}

#[test]
fn a_field_that_is_set_stays_never_indexed() {
    let mut head = Fields::default();
    head.append(Field { name: b"authorization", value: b"old", is_never_indexed: true });
    head.set("authorization", "new").unwrap();
    assert!(head.iter().eq([Field {
        name: b"authorization",
        value: b"new",
        is_never_indexed: true
    }]));
}

#[test]
fn an_edit_that_would_be_malformed_changes_nothing() {
    let mut head = fields(&[("a", "1")]);
    assert!(head.set("a", "1\r\nb: 2").is_err());
    assert!(head.add("connection", "close").is_err());
    assert_eq!(head, fields(&[("a", "1")]));
}

#[test]
fn a_head_counts_against_its_budget_with_its_copies_until_they_shrink_or_go() {
    let budget = Budget::new(100_000);
    let mut head = fields(&[(":path", "/"), ("a", &"x".repeat(30_000))]);
    head.charge_to(&budget);
    let copy = head.clone();
    assert!(budget.left() < 40_000);
    head.retain(|field| field.is_pseudo());
    assert!((69_000..70_000).contains(&budget.left()));
    drop((head, copy));
    assert_eq!(budget.left(), 100_000);
}

#[test]
fn no_value_reaches_a_log() {
    assert_eq!(format!("{:?}", fields(&[("cookie", "secret")])), "[cookie (6 bytes)]");
}

#[test]
fn only_nul_lf_and_cr_are_refused_in_a_value_wherever_they_are() {
    for length in 1..20 {
        for place in 0..length {
            for byte in 0..=u8::MAX {
                let mut value = vec![b'a'; length];
                value[place] = byte;
                let is_refused = Field::new(b"a", &value).check().is_err();
                assert_eq!(is_refused, b"\0\n\r".contains(&byte), "{value:?}");
            }
        }
    }
}
