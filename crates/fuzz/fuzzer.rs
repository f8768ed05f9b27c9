//! Hands the target that `BOROUGH_FUZZ_TARGET` names to libFuzzer.

#![no_main]

mod targets;

use std::{env, fs, path::PathBuf, sync::LazyLock};

use self::targets::Target;

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("BOROUGH_FUZZ_TARGET").unwrap_or_default();
    targets::ALL
        .iter()
        .find(|target| target.name == name)
        .expect("run this with `cargo xtask fuzz`")
});

fn plant_seeds() {
    let Some(corpus) = env::var_os("BOROUGH_FUZZ_CORPUS").map(PathBuf::from) else { return };
    for (index, seed) in (TARGET.seeds)().iter().enumerate() {
        fs::write(corpus.join(format!("seed-{index}")), seed).expect("the corpus can be written");
    }
}

libfuzzer_sys::fuzz_target!(init: plant_seeds(), |input: &[u8]| {
    (TARGET.run)(input);
});
