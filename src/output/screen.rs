//! A result that is shown again and again: redrawn on a terminal, and else printed each time.

use std::{
    io::{self, IsTerminal},
    pin::Pin,
    time::Duration,
};

use anyhow::Result;
use borough_api::text::without_controls;
use crossterm::{
    cursor,
    event::{Event, EventStream, KeyCode, KeyEventKind, KeyModifiers},
    execute, queue,
    style::Print,
    terminal::{self, Clear, ClearType},
};
use serde_json::Value;
use tokio::time::{Instant, Interval, MissedTickBehavior};
use tokio_stream::StreamExt;

use super::Format;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
const LONGEST_INTERVAL: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
pub struct Refresh {
    /// How often to show it [default: 1s for top, 2s for stat, 15s for fleet]
    #[arg(long, value_name = "DURATION", value_parser = interval)]
    interval: Option<Duration>,
    /// Exit after showing it this many times
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
}

pub struct Screen {
    format: Option<Format>,
    /// `None` unless a person is at a terminal.
    keys: Option<EventStream>,
    stop: Pin<Box<dyn Future<Output = ()>>>,
    ticks: Interval,
    frames_left: Option<u64>,
}

pub enum Wake {
    Tick,
    /// A key was pressed, or with `None` the window's size changed.
    Input(Option<char>),
    Quit,
}

impl Screen {
    pub fn open(
        format: Option<Format>,
        refresh: &Refresh,
        default_interval: Duration,
    ) -> Result<Self> {
        let interval = refresh.interval.unwrap_or(default_interval);
        let mut ticks = tokio::time::interval_at(Instant::now() + interval, interval);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut screen = Self {
            format,
            keys: None,
            stop: Box::pin(borough_daemon::stop_signal()?),
            ticks,
            frames_left: refresh.count,
        };
        // What was shown a given number of times should stay to be read.
        if format.is_none()
            && refresh.count.is_none()
            && io::stdout().is_terminal()
            && io::stdin().is_terminal()
        {
            terminal::enable_raw_mode()?;
            screen.keys = Some(EventStream::new());
            execute!(
                io::stdout(),
                terminal::EnterAlternateScreen,
                terminal::DisableLineWrap,
                cursor::Hide
            )?;
        }
        Ok(screen)
    }

    pub fn is_interactive(&self) -> bool {
        self.keys.is_some()
    }

    pub async fn wake(&mut self) -> Result<Wake> {
        if self.frames_left == Some(0) {
            return Ok(Wake::Quit);
        }
        loop {
            let input = async {
                self.keys.as_mut()?.next().await.or(Some(Err(io::ErrorKind::UnexpectedEof.into())))
            };
            let event = tokio::select! {
                () = &mut self.stop => return Ok(Wake::Quit),
                _ = self.ticks.tick() => return Ok(Wake::Tick),
                Some(event) = input => event?,
            };
            match event {
                Event::Resize(..) => return Ok(Wake::Input(None)),
                Event::Key(key) if key.kind == KeyEventKind::Press => match key.code {
                    KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => {
                        return Ok(Wake::Quit);
                    }
                    KeyCode::Char('q') | KeyCode::Esc => return Ok(Wake::Quit),
                    KeyCode::Char(key) => return Ok(Wake::Input(Some(key))),
                    _ => {}
                },
                _ => {}
            }
        }
    }

    /// Runs `work`, unless the person quits first.
    pub async fn unless_quit<T>(&mut self, work: impl Future<Output = T>) -> Result<Option<T>> {
        let quit = async {
            while !matches!(self.wake().await?, Wake::Quit) {}
            Ok(None)
        };
        tokio::select! {
            biased;
            done = work => Ok(Some(done)),
            quit = quit => quit,
        }
    }

    pub fn show(&mut self, value: Value, for_people: &str) -> Result<()> {
        self.frames_left = self.frames_left.map(|left| left.saturating_sub(1));
        match self.format {
            Some(format) => super::record(format, value),
            None if self.is_interactive() => draw(for_people),
            None => super::say(&format!("{}\n\n", for_people.trim_end())),
        }
    }
}

fn draw(text: &str) -> Result<()> {
    let (columns, rows) = terminal::size()?;
    let mut frame = Vec::new();
    for (row, line) in (0..rows).zip(text.lines().chain(std::iter::repeat(""))) {
        queue!(
            frame,
            cursor::MoveTo(0, row),
            Clear(ClearType::CurrentLine),
            Print(fitted(&without_controls(line), columns.into()))
        )?;
    }
    super::print(&String::from_utf8(frame)?)
}

/// Cuts a line between words, since half a number would read as another number.
fn fitted(line: &str, columns: usize) -> &str {
    match line.char_indices().nth(columns) {
        Some((end, ' ')) => &line[..end],
        Some((end, _)) => &line[..line[..end].rfind(' ').unwrap_or(end)],
        None => line,
    }
}

/// `None` unless standard output is a terminal.
pub fn width() -> Option<usize> {
    io::stdout().is_terminal().then(terminal::size)?.ok().map(|(columns, _)| columns.into())
}

impl Drop for Screen {
    fn drop(&mut self) {
        if self.is_interactive() {
            let _ = execute!(
                io::stdout(),
                cursor::Show,
                terminal::EnableLineWrap,
                terminal::LeaveAlternateScreen
            );
            let _ = terminal::disable_raw_mode();
        }
    }
}

fn interval(text: &str) -> Result<Duration, String> {
    let interval = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let is_sane = (SHORTEST_INTERVAL..=LONGEST_INTERVAL).contains(&interval);
    is_sane.then_some(interval).ok_or_else(|| "it must be from 100ms to 1h".to_owned())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_line_that_is_too_wide_loses_whole_figures() {
        assert_eq!(
            [12, 8, 7, 2].map(|columns| super::fitted("api é 123 45", columns)),
            ["api é 123 45", "api é", "api é", "ap"]
        );
    }
}
