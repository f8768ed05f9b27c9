//! `borough kustomize`: `inject` as a KRM function.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use borough_admin::live::items;
use clap::Parser;
use heck::ToKebabCase;
use serde_json::Value;

use super::inject::Options;
use crate::{input, output, scope::Scope};

/// The function's `spec` holds the flags of `inject`, so the two cannot differ.
#[derive(Parser)]
#[command(name = "spec", no_binary_name = true, disable_help_flag = true)]
struct Settings {
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    scope: Scope,
}

pub async fn run() -> Result<()> {
    let (name, bytes) = input::read(Path::new("-"))?;
    let list = borough_manifest::only_document(&bytes).context(name.clone())?;
    if list["kind"] != "ResourceList" {
        bail!(
            "{name} is no ResourceList. Kustomize runs this command; for a manifest, use `borough inject`"
        );
    }
    let Settings { options, scope } =
        settings(&list["functionConfig"]["spec"]).context("the function's spec")?;
    let options = options.resolve(&scope, &name, &bytes).await?;
    let rewritten = borough_manifest::inject(&bytes, &options).context(name)?;
    for note in &rewritten.notes {
        output::note(&note.to_string());
    }
    output::print(&rewritten.text)
}

fn settings(spec: &Value) -> Result<Settings> {
    let mut flags = Vec::new();
    for (key, value) in
        spec.as_object().context("it must be a mapping, such as {plane: team-a/main}")?
    {
        let flag = format!("--{}", key.to_kebab_case());
        for value in if value.is_array() { items(value) } else { std::slice::from_ref(value) } {
            match value {
                Value::Bool(true) => flags.push(flag.clone()),
                // To YAML 1.1 a bare `off` is a boolean.
                Value::Bool(false) if key == "takeover" => flags.push(format!("{flag}=off")),
                Value::Bool(false) => {}
                Value::String(text) => flags.push(format!("{flag}={text}")),
                Value::Number(number) => flags.push(format!("{flag}={number}")),
                _ => bail!("{key} must be text, a number, true or false"),
            }
        }
    }
    Settings::try_parse_from(flags).map_err(|error| {
        let text = error.render().to_string();
        let cause = text
            .split("Usage:")
            .next()
            .unwrap_or_default()
            .split("For more information")
            .next()
            .unwrap_or_default();
        anyhow!(
            "{}\nIts keys are the flags of `borough inject`, in camel case",
            cause.trim_start_matches("error: ").trim_end()
        )
    })
}
