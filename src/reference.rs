//! Makes `docs/cli.md` from the commands themselves.

use std::{env, fmt::Write, fs};

use clap::{Arg, Command, CommandFactory};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/cli.md");
const REWRITE: &str = "BOROUGH_REWRITE=1 cargo test --workspace --bin borough reference";

#[test]
fn the_reference_is_that_of_the_commands() {
    let mut root = crate::Cli::command().disable_help_subcommand(true);
    root.build();
    let mut page =
        format!("# Commands\n\n<!-- Made by: {REWRITE} -->\n\nEvery command takes these:\n");
    page += &table(root.get_arguments().filter(|arg| arg.is_global_set()));
    describe_children(&root, &mut page);
    if env::var_os("BOROUGH_REWRITE").is_some() {
        fs::write(PAGE, &page).unwrap();
    }
    assert!(fs::read_to_string(PAGE).unwrap() == page, "docs/cli.md is outdated; run: {REWRITE}");
}

fn describe_children(parent: &Command, page: &mut String) {
    for command in
        parent.get_subcommands().filter(|child| !child.is_hide_set() && child.get_name() != "help")
    {
        let name = command.get_bin_name().unwrap();
        let usage = command.clone().render_usage().to_string();
        let about = command.get_long_about().or(command.get_about()).unwrap().to_string();
        let usage = usage.trim_start_matches("Usage: ").replace("\n       ", "\n");
        writeln!(page, "\n## {name}\n\n{}.\n\n```text\n{usage}\n```", about.trim_end_matches('.'))
            .unwrap();
        let is_own = |arg: &&Arg| {
            !parent
                .get_arguments()
                .any(|global| global.is_global_set() && global.get_id() == arg.get_id())
        };
        *page += &table(command.get_arguments().filter(is_own));
        command.get_after_help().inspect(|more| writeln!(page, "\n```text\n{more}\n```").unwrap());
        describe_children(command, page);
    }
}

fn table<'a>(args: impl Iterator<Item = &'a Arg>) -> String {
    let rows = args.filter(|arg| !arg.is_hide_set() && arg.get_id() != "help").map(|arg| {
        let short = arg.get_short().map(|letter| format!("-{letter}, ")).unwrap_or_default();
        let mut help = arg.get_help().map(ToString::to_string).unwrap_or_default();
        let mut default = String::new();
        let choices = arg.get_possible_values();
        if arg.get_action().takes_values() {
            default.extend(
                arg.get_default_values().iter().map(|value| format!("`{}`", value.display())),
            );
            let choices = Vec::from_iter(choices.iter().map(|choice| choice.get_name())).join(", ");
            help.extend((!choices.is_empty()).then(|| format!(" ({choices})")));
        }
        let parts = help.trim().split('`').zip(["\\<", "<"].into_iter().cycle());
        let help =
            Vec::from_iter(parts.map(|(part, bracket)| part.replace('<', bracket))).join("`");
        let cells = [format!("`{short}{arg}`"), default, help.replace('\n', " ")];
        format!("| {} |\n", cells.map(|cell| cell.replace('|', "\\|")).join(" | "))
    });
    match rows.collect::<String>() {
        rows if rows.is_empty() => rows,
        rows => format!("\n| Argument | Default | |\n|---|---|---|\n{rows}"),
    }
}
