//! The fuzz targets as quick tests, on their seeds and on the same few mutations each time.

mod targets;

use std::panic;

const MUTATIONS: usize = 300;

#[test]
fn each_target_accepts_its_seeds_and_holds_on_their_mutations() {
    for target in &targets::ALL {
        let seeds = (target.seeds)();
        let mut random = fastrand::Rng::with_seed(1);
        let accepts = |input: &[u8]| {
            let outcome = panic::catch_unwind(|| (target.run)(input));
            outcome.unwrap_or_else(|_| panic!("{}: {}", target.name, input.escape_ascii()))
        };
        for seed in &seeds {
            assert!(accepts(seed), "{} refuses {}", target.name, seed.escape_ascii());
        }
        let refused = (0..MUTATIONS).filter(|_| {
            let [mut input, other] = [(); 2].map(|()| random.choice(&seeds).unwrap().clone());
            let at = random.usize(..input.len());
            let from = random.usize(..other.len());
            let lost = at..input.len().min(at + random.usize(..4));
            input.splice(lost, other[from..].iter().copied().take(random.usize(..12)));
            !accepts(&input)
        });
        assert!(refused.count() > 0, "{} accepts everything", target.name);
    }
}
