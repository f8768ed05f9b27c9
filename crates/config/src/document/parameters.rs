//! The values that a Template lets a claimant choose.

use std::{collections::BTreeMap, fmt};

use regex_lite::{Regex, RegexBuilder};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Flaw, schema};
use crate::FieldName;

const DEFAULT_LENGTH: usize = 253;
const MAX_LENGTH: usize = 4096;
const MAX_PATTERN_BYTES: usize = 64 << 10;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a mapping")]
pub struct Parameter {
    #[serde(rename = "type")]
    pub kind: ParameterType,
    /// Shown to claimants.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    /// Without it, a Claim must give a value.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub default: Option<Value>,
    /// The only values that are allowed.
    #[serde(default, rename = "enum", skip_serializing_if = "Option::is_none")]
    pub choices: Option<Vec<Value>>,
    /// Of an integer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub minimum: Option<i64>,
    /// Of an integer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub maximum: Option<i64>,
    /// Of a string, in characters. The default is 253.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = MAX_LENGTH))]
    pub max_length: Option<usize>,
    /// A regular expression that the whole of a string must match.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pattern: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ParameterType {
    String,
    Integer,
    Boolean,
}

/// A value for each parameter: the one that is `given`, or its default.
pub(super) fn resolve(
    declared: &BTreeMap<FieldName, Parameter>,
    given: &BTreeMap<FieldName, Value>,
) -> Result<BTreeMap<FieldName, Value>, Flaw> {
    let flaw =
        |name: &FieldName, problem| Flaw::new(&["spec", "parameters", name.as_str()], problem);
    if let Some(name) = given.keys().find(|name| !declared.contains_key(*name)) {
        return Err(flaw(name, unknown(name.as_str(), declared)));
    }
    let values = declared.iter().map(|(name, parameter)| {
        let value = given.get(name).or(parameter.default.as_ref());
        let value = value.ok_or_else(|| flaw(name, format!("it is missing; give {parameter}")))?;
        parameter.admit(value).map_err(|problem| flaw(name, problem))?;
        Ok((name.clone(), value.clone()))
    });
    values.collect()
}

pub(super) fn unknown(name: &str, declared: &BTreeMap<FieldName, Parameter>) -> String {
    if declared.is_empty() {
        "the Template has no parameters".to_owned()
    } else {
        schema::unknown("parameter", name, declared.keys().map(FieldName::as_str))
    }
}

impl Parameter {
    pub(super) fn check(&self) -> Result<(), String> {
        let has_range = self.minimum.is_some() || self.maximum.is_some();
        if has_range && self.kind != ParameterType::Integer {
            return Err("only an integer has a minimum or a maximum".into());
        }
        if (self.max_length.is_some() || self.pattern.is_some())
            && self.kind != ParameterType::String
        {
            return Err("only a string has a maxLength or a pattern".into());
        }
        if self.minimum.zip(self.maximum).is_some_and(|(least, most)| least > most)
            || self.choices == Some(Vec::new())
        {
            return Err("it allows no value".into());
        }
        if self.max_length > Some(MAX_LENGTH) {
            return Err(format!("maxLength is {MAX_LENGTH} at most"));
        }
        self.regex()?;
        self.choices.iter().flatten().chain(&self.default).try_for_each(|value| {
            self.admit(value)
                .map_err(|problem| format!("its own default or enum does not fit: {problem}"))
        })
    }

    /// The error does not repeat the value.
    fn admit(&self, value: &Value) -> Result<(), String> {
        let fits = match (self.kind, value) {
            (ParameterType::Boolean, Value::Bool(_)) => true,
            (ParameterType::Integer, Value::Number(number)) => {
                number.as_i64().is_some_and(|number| {
                    (self.minimum.unwrap_or(i64::MIN)..=self.maximum.unwrap_or(i64::MAX))
                        .contains(&number)
                })
            }
            // Kubernetes would put one of the provider's variables in the place of `$(NAME)`.
            (ParameterType::String, Value::String(text))
                if text.contains(char::is_control) || text.contains("$(") =>
            {
                return Err("a string may hold no line break, control character or $(".into());
            }
            (ParameterType::String, Value::String(text)) => {
                text.chars().count() <= self.max_length.unwrap_or(DEFAULT_LENGTH)
                    && self.regex()?.is_none_or(|regex| regex.is_match(text))
            }
            _ => false,
        };
        let is_listed = self.choices.as_ref().is_none_or(|choices| choices.contains(value));
        if fits && is_listed { Ok(()) } else { Err(format!("expected {self}")) }
    }

    fn regex(&self) -> Result<Option<Regex>, String> {
        let build =
            |pattern: &str| RegexBuilder::new(pattern).size_limit(MAX_PATTERN_BYTES).build();
        // Alone first, since `a)|(b` would get out of the anchors.
        let whole =
            |pattern: &String| build(pattern).and_then(|_| build(&format!(r"\A(?:{pattern})\z")));
        self.pattern
            .as_ref()
            .map(whole)
            .transpose()
            .map_err(|error| format!("its pattern cannot be used: {error}"))
    }
}

/// What it allows, in words.
impl fmt::Display for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.kind, &self.choices) {
            (_, Some(choices)) => write!(
                f,
                "one of {}",
                Vec::from_iter(choices.iter().map(Value::to_string)).join(", ")
            ),
            (ParameterType::Boolean, None) => f.write_str("true or false"),
            (ParameterType::Integer, None) => {
                f.write_str("a whole number")?;
                self.minimum.iter().try_for_each(|least| write!(f, " from {least}"))?;
                self.maximum.iter().try_for_each(|most| write!(f, " up to {most}"))
            }
            (ParameterType::String, None) => {
                write!(
                    f,
                    "a string of up to {} characters",
                    self.max_length.unwrap_or(DEFAULT_LENGTH)
                )?;
                self.pattern.iter().try_for_each(|pattern| write!(f, " that matches {pattern}"))
            }
        }
    }
}
