use std::{fs, future::pending, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    sync::oneshot,
};

use super::{
    dispatcher::Placement,
    scaling::{SAMPLES_UNTIL_SHRINKING, Scaling},
    *,
};

async fn arrive(placement: Placement) -> (usize, Assigned) {
    let (tell, told) = oneshot::channel();
    placement.run(|assigned| drop(tell.send((WorkerId::current().0, assigned))));
    told.await.unwrap()
}

/// The workers that get so many connections, which all stay open.
async fn workers_of(dispatcher: &Dispatcher, count: usize) -> Vec<usize> {
    let mut open = Vec::new();
    for _ in 0..count {
        open.push(arrive(dispatcher.place(Work::Connection)).await);
    }
    open.into_iter().map(|(worker, _)| worker).collect()
}

#[test]
fn the_most_workers_follow_the_cpu_limit_and_stay_few_on_a_large_node() {
    assert_eq!(most_within(Some(1), Some(64)), 1);
    assert_eq!(most_within(Some(6), Some(64)), 6);
    assert_eq!(most_within(Some(6), Some(2)), 2);
    assert_eq!(most_within(Some(48), Some(64)), 16);
    assert_eq!(most_within(None, Some(64)), 4);
    assert_eq!(most_within(None, None), 1);
}

#[test]
fn a_cpu_limit_is_rounded_up_in_either_version_of_cgroups() {
    let limit = |files: &[(&str, &str)]| {
        let cgroup = tempfile::tempdir().unwrap();
        fs::create_dir(cgroup.path().join("cpu")).unwrap();
        for (name, text) in files {
            fs::write(cgroup.path().join(name), text).unwrap();
        }
        system::limit_in(cgroup.path())
    };
    let texts = ["50000 100000\n", "150000 100000\n", "max 100000\n", "1 0", ""];
    assert_eq!(texts.map(|text| limit(&[("cpu.max", text)])), [Some(1), Some(2), None, None, None]);
    let old =
        |quota| limit(&[("cpu/cpu.cfs_quota_us", quota), ("cpu/cpu.cfs_period_us", "100000\n")]);
    assert_eq!(["300000\n", "-1\n"].map(old), [Some(3), None]);
}

#[test]
fn the_allowed_cores_are_those_of_the_mask() {
    let status = "Name:\tproxy\nCpus_allowed:\t01,000000f3\nCpus_allowed_list:\t0-1,4-7,32\n";
    assert_eq!(system::cores_in(status), Some(7));
}

#[test]
fn a_worker_is_added_only_when_all_are_busy_and_only_up_to_the_most() {
    let next = |loads: &[u32]| Scaling::default().next(loads, 3);
    assert_eq!([next(&[69]), next(&[70]), next(&[100, 0]), next(&[90, 90])], [1, 2, 2, 3]);
    assert_eq!(next(&[100, 100, 100]), 3);
}

#[test]
fn a_worker_is_given_up_only_after_a_long_calm() {
    let mut scaling = Scaling::default();
    for (last, expected) in [([60, 10], 2), ([10, 10], 1)] {
        for _ in 1..SAMPLES_UNTIL_SHRINKING {
            assert_eq!(scaling.next(&[10, 10], 2), 2);
        }
        assert_eq!(scaling.next(&last, 2), expected);
    }
}

#[tokio::test]
async fn a_fixed_number_of_workers_share_the_connections_from_the_start() {
    let settings = Workers::new(3, true);
    let (dispatcher, _supervisor) = Dispatcher::start(&settings);
    assert_eq!(workers_of(&dispatcher, 6).await, [0, 1, 2, 0, 1, 2]);
    assert_eq!(settings.carrying(Work::Connection), [0, 0, 0]);
}

#[tokio::test]
async fn work_is_kept_apart_from_the_workers_that_are_taken() {
    let (dispatcher, _supervisor) = Dispatcher::start(&Workers::new(3, true));
    let taken = [0, 0, 1, 2, 2].map(WorkerId);
    assert_eq!(arrive(dispatcher.place_apart(Work::Link, &taken)).await.0, 1);
}

#[tokio::test]
async fn a_second_worker_gets_connections_only_once_the_first_is_busy() {
    let (dispatcher, supervisor) = Dispatcher::start(&Workers::new(4, false));
    assert_eq!(workers_of(&dispatcher, 3).await, [0, 0, 0]);
    let keep_busy = async {
        while dispatcher.in_use() == 1 {
            std::thread::sleep(Duration::from_millis(10));
            tokio::task::yield_now().await;
        }
    };
    tokio::select! {
        error = supervisor.run() => panic!("{error}"),
        () = keep_busy => {}
    }
    assert_eq!(workers_of(&dispatcher, 3).await, [1, 1, 1]);
}

#[tokio::test]
async fn a_socket_works_on_its_new_worker_and_closes_when_the_proxy_ends() {
    let (dispatcher, supervisor) = Dispatcher::start(&Workers::new(2, true));
    let (mut near, far) = UnixStream::pair().unwrap();
    dispatcher.place_apart(Work::Connection, &[WorkerId(0)]).hand_over(far, |mut far, _| {
        tokio::spawn(async move {
            let asked = far.read_u8().await.unwrap();
            far.write_u8(asked + WorkerId::current().0 as u8).await.unwrap();
            pending::<()>().await;
        });
    });
    near.write_u8(10).await.unwrap();
    assert_eq!(near.read_u8().await.unwrap(), 11);
    drop(supervisor);
    assert_eq!(near.read(&mut [0]).await.unwrap(), 0);
}

#[tokio::test]
async fn a_tasks_panic_leaves_its_worker_running() {
    let (dispatcher, _supervisor) = Dispatcher::start(&Workers::new(2, true));
    let second = || dispatcher.place_apart(Work::Connection, &[WorkerId(0)]);
    second().run(|_| panic!("a fault in one connection"));
    assert_eq!(arrive(second()).await.0, 1);
}

#[tokio::test]
async fn the_end_of_a_workers_thread_ends_the_proxy() {
    let (dispatcher, supervisor) = Dispatcher::start(&Workers::new(2, true));
    workers_of(&dispatcher, 2).await;
    supervisor.stop_threads();
    assert_eq!(supervisor.run().await.to_string(), "a worker's thread has ended");
}
