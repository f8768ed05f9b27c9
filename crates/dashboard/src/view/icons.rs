//! Line icons, each one path on a grid of 24.

use maud::{Markup, html};

pub const OVERVIEW: &str = "M4 4h7v7H4zM15 4h5v7h-5zM4 15h5v5H4zM13 15h7v5h-7z";
pub const GRAPH: &str =
    "M3 9.5h5v5H3zM16 4h5v5h-5zM16 15h5v5h-5zM8 12c5 0 3-5.5 8-5.5M8 12c5 0 3 5.5 8 5.5";
pub const TAP: &str = "M3 12h4l3-7 4 14 3-7h4";
pub const TRUST: &str = "M12 3l8 3v6c0 4-3 7.5-8 9-5-1.5-8-5-8-9V6zM9 12l2 2 4-4";
pub const FLEET: &str = "M12 3l9 4.5-9 4.5-9-4.5zM3 12l9 4.5 9-4.5M3 16.5l9 4.5 9-4.5";
pub const LOCK: &str = "M5 11h14v9H5zM8 11V8a4 4 0 018 0v3";
pub const UNLOCKED: &str = "M3 11h14v9H3zM13 11V8a4 4 0 018 0v1";
pub const PEER: &str =
    "M12 3a9 9 0 100 18 9 9 0 000-18zM3 12h18M12 3c-5 5-5 13 0 18 5-5 5-13 0-18z";
pub const EXIT: &str = "M10 4H4v16h6M9 12h12M17 8l4 4-4 4";
pub const WARNING: &str = "M12 4l9.5 16h-19zM12 10v4M12 17v.1";
pub const INFO: &str = "M12 3a9 9 0 100 18 9 9 0 000-18zM12 11v5M12 8v.1";
pub const THEME: &str = "M20 14a8.5 8.5 0 01-10-10 8.5 8.5 0 1010 10z";

pub fn icon(path: &str) -> Markup {
    html! { svg.icon viewBox="0 0 24 24" aria-hidden="true" { path d=(path) {} } }
}
