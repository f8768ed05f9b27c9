//! `--output` and `--color`. Only this command has `-o markdown`.

use std::{
    env,
    io::{self, IsTerminal},
};

use anyhow::Result;
use borough_manifest::preview::Report;
use clap::{
    Arg, ArgMatches, ColorChoice, Command, Error,
    builder::{PossibleValuesParser, TypedValueParser},
};

use super::text;
use crate::output::{self, Format};

/// The name of the common option, whose place this one takes.
const OUTPUT: &str = "output";
const COLOR: &str = "color";
const MARKDOWN: &str = "markdown";

pub struct Style {
    is_markdown: bool,
    color: ColorChoice,
}

impl Style {
    pub fn print(&self, report: &Report, format: Option<Format>) -> Result<()> {
        match format {
            _ if self.is_markdown => output::print(&report.to_markdown()),
            None if !report.errors.is_empty() => Ok(()),
            None => output::print(&text::page(report, self.has_colour())),
            format => output::report(format, report.to_json(), String::new),
        }
    }

    fn has_colour(&self) -> bool {
        let is_unwanted = env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
            || env::var_os("TERM").is_some_and(|term| term == "dumb");
        match self.color {
            ColorChoice::Auto => io::stdout().is_terminal() && !is_unwanted,
            choice => choice == ColorChoice::Always,
        }
    }
}

impl clap::Args for Style {
    fn augment_args(command: Command) -> Command {
        // clap hands the value on to the common option, so it must have that one's type.
        let formats = PossibleValuesParser::new(["json", "yaml", MARKDOWN])
            .map(|word| if word == "json" { Format::Json } else { Format::Yaml });
        let output = Arg::new(OUTPUT).short('o').long(OUTPUT).value_name("FORMAT");
        let color = Arg::new(COLOR).long(COLOR).value_name("WHEN").default_value("auto");
        command
            .arg(output.value_parser(formats).help("Print for programs, or for a merge request"))
            .arg(color.value_parser(clap::value_parser!(ColorChoice)).help("Colour the diff"))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Style {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, Error> {
        Ok(Self {
            is_markdown: matches.get_raw(OUTPUT).into_iter().flatten().any(|word| word == MARKDOWN),
            color: matches.get_one(COLOR).copied().unwrap_or_default(),
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        Self::from_arg_matches(matches).map(|style| *self = style)
    }
}
