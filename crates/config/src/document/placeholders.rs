//! The `${…}` in a Template's strings. They are filled in one pass over values that are parsed
//! already, so what a claimant gives is never read as YAML or as a placeholder.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::Flaw;
use crate::{FieldName, Namespace};

/// Of all the strings of one object or output, once they are filled.
const MAX_FILLED_BYTES: usize = 256 << 10;

/// What the placeholders of one instance stand for.
#[derive(Debug, Clone, PartialEq)]
pub struct Filling {
    pub instance: String,
    pub claim_namespace: Namespace,
    pub claim_name: String,
    pub parameters: BTreeMap<FieldName, Value>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Part<'a> {
    Text(&'a str),
    Instance,
    ClaimNamespace,
    ClaimName,
    Parameter { name: &'a str, as_text: bool },
}

pub(super) fn parse(mut text: &str) -> Result<Vec<Part<'_>>, String> {
    let mut parts = Vec::new();
    while let Some((before, rest)) = text.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            parts.extend([Part::Text(before), Part::Text("${")]);
            text = rest;
            continue;
        }
        let (inner, rest) =
            rest.split_once('}').ok_or("a ${ is not closed; write $${ for a plain one")?;
        let part = match (inner, inner.strip_prefix("params.")) {
            ("instance", _) => Part::Instance,
            ("claim.namespace", _) => Part::ClaimNamespace,
            ("claim.name", _) => Part::ClaimName,
            (_, Some(name)) => Part::Parameter { name: name.strip_suffix(":text").unwrap_or(name), as_text: name.ends_with(":text") },
            _ => return Err("unknown placeholder; use ${instance}, ${claim.namespace}, ${claim.name} or ${params.NAME}, and write $${ for a plain ${".into()),
        };
        parts.extend([Part::Text(before), part]);
        text = rest;
    }
    parts.push(Part::Text(text));
    parts.retain(|part| *part != Part::Text(""));
    Ok(parts)
}

/// Calls `check` with each string's parts, and the keys and indices that lead to it.
pub(super) fn check_each(
    value: &Value,
    path: &mut Vec<String>,
    check: &impl Fn(&[String], &[Part]) -> Result<(), String>,
) -> Result<(), Flaw> {
    let children: Vec<_> = match value {
        Value::String(text) => {
            return parse(text)
                .and_then(|parts| check(path, &parts))
                .map_err(|problem| Flaw { path: path.clone(), problem });
        }
        Value::Array(items) => {
            items.iter().enumerate().map(|(index, item)| (index.to_string(), item)).collect()
        }
        Value::Object(fields) => fields.iter().map(|(key, value)| (key.clone(), value)).collect(),
        _ => return Ok(()),
    };
    for (step, child) in children {
        if step.contains("${") {
            return Err(Flaw {
                path: path.clone(),
                problem: "a key cannot hold a placeholder".into(),
            });
        }
        path.push(step);
        check_each(child, path, check)?;
        path.pop();
    }
    Ok(())
}

impl Filling {
    /// A parameter that is a whole string keeps its type.
    pub fn fill(&self, object: &Value) -> Result<Value, String> {
        self.fill_within(object, &mut { MAX_FILLED_BYTES })
    }

    pub fn fill_text(&self, text: &str) -> Result<String, String> {
        self.join(&parse(text)?, &mut { MAX_FILLED_BYTES })
    }

    fn fill_within(&self, value: &Value, room: &mut usize) -> Result<Value, String> {
        Ok(match value {
            Value::String(text) => match &parse(text)?[..] {
                [Part::Parameter { name, as_text: false }]
                    if !self.parameter(name)?.is_string() =>
                {
                    self.parameter(name)?.clone()
                }
                parts => json!(self.join(parts, room)?),
            },
            Value::Array(items) => {
                items.iter().map(|item| self.fill_within(item, room)).collect::<Result<_, _>>()?
            }
            Value::Object(fields) => Value::Object(
                fields
                    .iter()
                    .map(|(key, value)| Ok((key.clone(), self.fill_within(value, room)?)))
                    .collect::<Result<_, String>>()?,
            ),
            other => other.clone(),
        })
    }

    fn join(&self, parts: &[Part], room: &mut usize) -> Result<String, String> {
        let mut filled = String::new();
        for part in parts {
            match part {
                Part::Text(text) => filled += text,
                Part::Instance => filled += &self.instance,
                Part::ClaimNamespace => filled += self.claim_namespace.as_str(),
                Part::ClaimName => filled += &self.claim_name,
                Part::Parameter { name, .. } => match self.parameter(name)? {
                    Value::String(text) => filled += text,
                    other => filled += &other.to_string(),
                },
            }
            if filled.len() > *room {
                return Err(format!(
                    "an object would have more than {} KiB of text",
                    MAX_FILLED_BYTES >> 10
                ));
            }
        }
        *room -= filled.len();
        Ok(filled)
    }

    fn parameter(&self, name: &str) -> Result<&Value, String> {
        let value = name.parse().ok().and_then(|name: FieldName| self.parameters.get(&name));
        value.ok_or_else(|| format!("the parameter {name} has no value"))
    }
}
