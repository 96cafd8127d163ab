//! The number of threads.

use crate::support::*;
use sporecast::prelude::*;
use sporecast::{num_threads, set_num_threads};
use std::time::Duration;

fn workers() -> usize {
    let tasks = std::fs::read_dir("/proc/self/task").unwrap();
    let name = |task: std::fs::DirEntry| std::fs::read_to_string(task.path().join("comm")).unwrap_or_default();
    tasks.flatten().map(name).filter(|name| name.starts_with("sporecast-")).count()
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "it counts threads in /proc")]
fn the_number_of_threads_can_change_between_calls_of_one_compiled_function() {
    in_own_process(&[("SPORECAST_THREADS", "1"), ("SPORECAST_DEVICE", "cpu")], || {
        let (x, square) = (Tensor::ones([200, 200]) * 0.5, jit::closure(|x: &Tensor| x.matmul(x).sum_all()));
        for (asked, threads, started) in [(0, 1, 0), (4, 4, 3), (2, 2, 3), (0, 1, 3), (5, 5, 4)] {
            set_num_threads(asked);
            (0..3).for_each(|_| assert_values(&square.call(&x), &[2e6]));
            // A worker names itself once it runs.
            let is_reached =
                (0..1000).any(|_| workers() == started || (std::thread::sleep(Duration::from_millis(5)), false).1);
            assert!(num_threads() == threads && is_reached, "{} workers for {threads} threads", workers());
        }
        set_num_threads(usize::MAX);
        assert_eq!(num_threads(), 256);
    });
}

#[test]
fn tensors_work_while_a_thread_is_ending() {
    struct Last(std::sync::mpsc::Sender<Result<f32>>);
    impl Drop for Last {
        fn drop(&mut self) {
            let x = Tensor::full([], 3.0).to(Device::CPU);
            self.0.send(grad(&x, |x| x * x).and_then(|slope| slope.item())).unwrap();
        }
    }
    thread_local!(static LAST: std::cell::OnceCell<Last> = const { std::cell::OnceCell::new() });
    if Device::default_device().unwrap() == Device::CPU {
        let (sender, receiver) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            LAST.with(|last| _ = last.set(Last(sender)));
            grad(&Tensor::ones([]), |x| x * 2).unwrap();
        });
        assert_eq!(receiver.recv().unwrap().unwrap(), 6.0);
    }
}
