use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::pool::Pool;

#[test]
fn every_task_runs_once_and_scratch_is_private() {
    for threads in [1, 2, 5, 64] {
        let (mut pool, mut scratch) = (Pool::new(threads).unwrap(), vec![0; threads * 64]);
        for count in (0..200).chain([5000]) {
            let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
            pool.run(count, &mut scratch, |tasks, scratch| {
                for task in tasks {
                    scratch.fill(task as u8);
                    runs[task].fetch_add(1, Relaxed);
                    assert_eq!(scratch, [task as u8; 64]);
                }
            });
            assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
        }
    }
}

#[test]
#[should_panic(expected = "a kernel panicked")]
fn a_panic_on_any_thread_reaches_the_caller() {
    let mut pool = Pool::new(3).unwrap();
    pool.run(30, &mut [], |tasks, _| tasks.for_each(|task| assert_ne!(task, 29)));
}
