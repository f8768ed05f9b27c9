//! The clock is paused, so a poll costs only what it is charged.

use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::task::{JoinSet, yield_now};

use super::*;

fn member(name: &str) -> Party {
    Party::Member(name.parse().unwrap())
}

#[derive(Default)]
struct Bench {
    scheduler: Arc<Scheduler>,
    tasks: JoinSet<()>,
}

impl Bench {
    fn with_cores(cores: usize) -> Self {
        Self { scheduler: Arc::new(Scheduler::new(cores)), tasks: JoinSet::new() }
    }

    /// Starts tasks that always have work, and returns the count of their polls.
    fn flood(&mut self, name: &str, tasks: usize, cost: Duration) -> Arc<AtomicUsize> {
        let polls = Arc::<AtomicUsize>::default();
        for _ in 0..tasks {
            let polls = polls.clone();
            self.tasks.spawn(self.scheduler.meter(member(name), Work::Queries).run(async move {
                loop {
                    charge(cost);
                    polls.fetch_add(1, Ordering::Relaxed);
                    yield_now().await;
                }
            }));
        }
        polls
    }

    fn worked(&self, name: &str) -> Duration {
        self.scheduler.usage_of(&member(name), Work::Queries).worked
    }

    fn is_told(&self, name: &str) -> bool {
        self.scheduler.limit_hits.of(&member(name), Limit::Cpu).is_recent()
    }
}

async fn pass(seconds: u64) {
    tokio::time::sleep(Duration::from_secs(seconds)).await;
}

#[tokio::test(start_paused = true)]
async fn a_call_of_many_steps_waits_for_at_most_one_poll_of_a_flood() {
    let mut bench = Bench::default();
    let polls = bench.flood("noisy", 1000, Duration::from_millis(20));
    pass(1).await;
    for (party, work) in [(member("quiet"), Work::Queries), (member("noisy"), Work::Proxies)] {
        let before = polls.load(Ordering::Relaxed);
        let call = async {
            for _ in 0..20 {
                yield_now().await;
            }
        };
        tokio::spawn(bench.scheduler.meter(party, work).run(call)).await.unwrap();
        assert!(polls.load(Ordering::Relaxed) - before <= 1);
    }
}

#[tokio::test(start_paused = true)]
async fn neither_more_tasks_nor_longer_polls_win_a_member_much_more_time() {
    let mut bench = Bench::default();
    bench.flood("few", 2, Duration::from_millis(10));
    bench.flood("many", 500, Duration::from_millis(10));
    bench.flood("long", 2, Duration::from_millis(200));
    pass(20).await;
    let [few, many, long] = ["few", "many", "long"].map(|name| bench.worked(name));
    assert!(many < few * 3 / 2 && long < few * 3 / 2, "{few:?} {many:?} {long:?}");
}

#[tokio::test(start_paused = true)]
async fn a_lone_member_with_short_polls_gets_all_the_time() {
    let mut bench = Bench::default();
    bench.flood("busy", 10, Duration::from_millis(2));
    pass(2).await;
    assert!(bench.worked("busy") >= Duration::from_secs(2));
}

#[tokio::test(start_paused = true)]
async fn a_lone_member_gets_the_time_of_every_core_and_no_more() {
    let mut bench = Bench::with_cores(2);
    bench.flood("busy", 10, Duration::from_millis(4));
    pass(2).await;
    assert_eq!(bench.worked("busy").as_secs(), 4);
}

#[tokio::test(start_paused = true)]
async fn more_tasks_win_a_member_little_on_several_cores() {
    let mut bench = Bench::with_cores(2);
    bench.flood("few", 2, Duration::from_millis(10));
    bench.flood("many", 500, Duration::from_millis(10));
    pass(20).await;
    let [few, many] = ["few", "many"].map(|name| bench.worked(name));
    assert!(many < few * 2, "{few:?} {many:?}");
}

#[tokio::test(start_paused = true)]
async fn a_member_is_told_of_lasting_throttling_until_a_minute_after_it_ends() {
    let mut bench = Bench::default();
    bench.flood("noisy", 10, Duration::from_millis(50));
    pass(1).await;
    assert!(!bench.is_told("noisy"));
    pass(5).await;
    assert!(bench.is_told("noisy") && !bench.is_told("quiet"));
    bench.tasks.abort_all();
    pass(61).await;
    assert!(!bench.is_told("noisy"));
}

#[tokio::test(start_paused = true)]
async fn work_is_charged_to_the_member_that_was_proven_and_so_is_that_of_its_tasks() {
    let bench = Bench::default();
    let call = async {
        work_for(&"shop".parse().unwrap()).await;
        charge(Duration::from_millis(1));
        spawn(async { charge(Duration::from_millis(2)) });
    };
    bench.scheduler.meter(Party::Strangers, Work::Queries).run(call).await;
    pass(1).await;
    assert_eq!(bench.worked("shop"), Duration::from_millis(3));
    assert!(bench.scheduler.usage_of(&Party::Strangers, Work::Queries).worked.is_zero());
}

#[tokio::test(start_paused = true)]
async fn a_member_is_not_charged_for_what_wakes_the_rest_of_its_task() {
    let bench = Bench::default();
    let cost = Duration::from_millis(1);
    let idle = std::future::poll_fn(|_| {
        charge(cost);
        Poll::<()>::Pending
    });
    let busy = async {
        for _ in 0..100 {
            yield_now().await;
        }
    };
    tokio::select! {
        () = bench.scheduler.meter(member("shop"), Work::Queries).run_within_task(idle) => {}
        () = busy => {}
    }
    assert_eq!(bench.worked("shop"), cost);
}
