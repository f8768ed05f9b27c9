//! One timer for a deadline that keeps moving.

use std::{pin::Pin, task::Context};

use tokio::time::{Instant, Sleep};

/// Whether `deadline` has passed. If not, the task is woken by then. The timer is set anew only when it
/// would be late or has rung, so moving a deadline for each request costs nothing.
pub(crate) fn has_come(
    deadline: Instant,
    mut alarm: Pin<&mut Sleep>,
    cx: &mut Context<'_>,
) -> bool {
    if deadline < alarm.deadline() {
        alarm.as_mut().reset(deadline);
    }
    while alarm.as_mut().poll(cx).is_ready() {
        if alarm.deadline() >= deadline {
            return true;
        }
        alarm.as_mut().reset(deadline);
    }
    false
}
