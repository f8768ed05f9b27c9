//! What Linux says of the cores that the proxy may use. Each answer is `None` on a system that does not tell.
//!
//! `available_parallelism` would round a limit down, and cannot say whether there is one.

use std::{fs, path::Path};

/// Rounded up to whole cores.
pub(super) fn cpu_limit() -> Option<usize> {
    limit_in(Path::new("/sys/fs/cgroup"))
}

pub(super) fn limit_in(cgroup: &Path) -> Option<usize> {
    let read = |file: &str| fs::read_to_string(cgroup.join(file)).ok();
    let of_version_1 =
        || Some(read("cpu/cpu.cfs_quota_us")? + " " + &read("cpu/cpu.cfs_period_us")?);
    let text = read("cpu.max").or_else(of_version_1)?;
    // With no limit the quota is `max` or `-1`.
    let mut numbers = text.split_ascii_whitespace().map(|word| word.parse::<usize>().ok());
    let quota = numbers.next()??;
    let period = numbers.next()?.filter(|period| *period > 0)?;
    Some(quota.div_ceil(period))
}

pub(super) fn allowed_cores() -> Option<usize> {
    cores_in(&fs::read_to_string("/proc/self/status").ok()?)
}

pub(super) fn cores_in(status: &str) -> Option<usize> {
    let mask = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed:"))?;
    let digits = mask.chars().filter_map(|digit| digit.to_digit(16));
    Some(digits.map(|digit| digit.count_ones() as usize).sum())
}
