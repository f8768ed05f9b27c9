//! The types of scalars, as kubectl's YAML 1.1 parser sees them.

use crate::base64;
use granit_parser::Tag;
use serde_json::{Number, Value};

/// The ways to write null.
pub(super) const NULLS: [&str; 5] = ["", "~", "null", "Null", "NULL"];

pub(super) fn resolve(text: &str, plain: bool, tag: Option<&Tag>) -> Value {
    let typed = match tag.map(|tag| tag.suffix_in_namespace("tag:yaml.org,2002:")) {
        None if plain => untagged(text),
        Some(Some(name)) => match &*name {
            "null" | "bool" | "int" | "float" => untagged(text),
            "binary" => binary(text),
            _ => None,
        },
        _ => None,
    };
    typed.unwrap_or_else(|| text.into())
}

fn untagged(text: &str) -> Option<Value> {
    match text {
        _ if NULLS.contains(&text) => Some(Value::Null),
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => {
            Some(true.into())
        }
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => {
            Some(false.into())
        }
        _ if text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) => {
            let digits = text.replace('_', "");
            integer(&digits).or_else(|| float(&digits)).map(Value::Number)
        }
        _ => None,
    }
}

fn integer(text: &str) -> Option<Number> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (radix, digits) = match unsigned.split_at_checked(2) {
        Some(("0x" | "0X", digits)) => (16, digits),
        Some(("0o" | "0O", digits)) => (8, digits),
        Some(("0b" | "0B", digits)) => (2, digits),
        _ if unsigned.starts_with('0') => (8, unsigned),
        _ => (10, unsigned),
    };
    let size = i128::from(u64::from_str_radix(digits, radix).ok()?);
    let number = Number::from_i128(if text.starts_with('-') { -size } else { size });
    number.filter(|_| !digits.starts_with('+'))
}

/// kubectl sends `1e3` and `2.0` on as whole numbers.
fn float(text: &str) -> Option<Number> {
    let number: f64 = text.parse().ok()?;
    if number.fract() == 0.0 && number.abs() < 2_f64.powi(53) {
        Some((number as i64).into())
    } else {
        Number::from_f64(number)
    }
}

fn binary(text: &str) -> Option<Value> {
    let bytes = base64::decode(&text.split_whitespace().collect::<String>())?;
    Some(String::from_utf8_lossy(&bytes).into())
}
