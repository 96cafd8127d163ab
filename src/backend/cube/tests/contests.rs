//! A candidate is used only after it has agreed with the plain kernel.

use super::candidates::with_cores;
use super::*;
use crate::backend::cube::code::{Code, Slot};
use crate::backend::cube::launch::{Call, Candidate, Case, Contest, Judge, Launch, Program, Schedule};
use crate::backend::cube::view::Form;
use cubecl::prelude::Client;
use cubecl::server::Handle;
use std::cell::Cell;

const LEN: usize = 67;

/// Doubles each element, or fails to in the way that its name says.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Double {
    name: &'static str,
    out: Slot,
    input: Slot,
}

impl Program for Double {
    fn write(&self, code: &Code) {
        code.each(|at| {
            let x = code.load(self.input, at);
            match self.name {
                "is wrong at the edge" => code.store(self.out, at, at.eq(LEN as u32 - 1).select(x, x + x)),
                "leaves one out" => code.when(at.ne(5), || code.store(self.out, at, x + x)),
                "does not compile" => code.store(self.out, at, code.vector(&[x, at]).lanes()[1]),
                "stops the compiler" => panic!("this kernel has no code"),
                _ => code.store(self.out, at, x + x),
            }
        });
    }
}

struct Panics;

impl Launch for Panics {
    unsafe fn submit(&self, _: &Client, _: &[Handle]) {
        panic!("the launch is refused");
    }
}

fn add(schedule: &mut Schedule, name: &'static str, case: &Case) -> Result<()> {
    let mut call = Call::new(schedule, LEN);
    let double = Double { name, out: call.output(&case.results[0]), input: call.input(&case.operands[0]) };
    call.launch(
        double,
        case.results[0].len() - usize::from(name == "is wrong when large" && case.results[0].len() > LEN),
    )?;
    if name == "does not launch" {
        schedule.push(Panics);
    }
    Ok(())
}

/// The winner for a class, and how many kernels were scheduled to find it.
fn hold(device: Device, kind: &str, names: &[&'static str], class: usize) -> (Option<&'static str>, usize) {
    let (forms, scheduled) = ([(); 2].map(|()| Form::row_major(DType::F32, 1, false)), Cell::new(0));
    let contest = Contest {
        kind: kind.into(),
        forms: &forms,
        candidates: names.iter().map(|name| Candidate { name, rounding: 0.0, is_preferred: true }).collect(),
        cases: &|| [LEN, LEN, 4 * LEN].map(|len| Case::new(&forms, &[&[len], &[len]], 1)).into(),
        add: &|schedule, at, case| {
            scheduled.set(scheduled.get() + 1);
            add(schedule, at.map_or("plain", |at| names[at]), case)
        },
        prepare: None,
    };
    (runtime_of(device).unwrap().choose(&contest, class).map(|at| names[at]), scheduled.get())
}

fn dropped(device: Device) -> Vec<&'static str> {
    runtime_of(device).unwrap().verdicts.lock().dropped.clone()
}

#[test]
fn a_candidate_that_fails_is_dropped_once_and_the_device_goes_on() {
    let bad = [
        "does not compile",
        "stops the compiler",
        "does not launch",
        "is wrong at the edge",
        "leaves one out",
        "is wrong when large",
    ];
    for runtime in runtimes() {
        let device = variant(runtime, "with bad candidates", |_| ());
        assert_eq!(hold(device, "all", &[&bad[..], &["is right"]].concat(), 0).0, Some("is right"));
        assert_eq!(hold(device, "the bad ones", &bad, 0), (None, 1));
        assert_eq!(dropped(device), bad);
        agree(&[device], EXACT, "later work", |device| {
            vec![run(Op::Unary(crate::ir::Unary::Neg), &[&random(device, &[5])])]
        });
    }
}

#[test]
fn all_classes_are_timed_at_once_and_the_choice_is_kept() {
    for runtime in runtimes() {
        let [first, second] = [(); 2].map(|()| variant(runtime, "tuned", |_| ()));
        let (winner, scheduled) = hold(first, "kept", &["is right"], 0);
        assert!(winner.is_some() && scheduled >= 2);
        assert_eq!(hold(first, "kept", &["is right"], 1), (winner, 0));
        // With the choice on disk, only the plain kernel and the winner run, on the ragged case.
        #[cfg(feature = "compile-cache")]
        let is_on_disk = crate::backend::cube::launch::cache::CACHE.is_some();
        #[cfg(not(feature = "compile-cache"))]
        let is_on_disk = false;
        assert_eq!(hold(second, "kept", &["is right"], 1), (winner, if is_on_disk { 2 } else { 8 }));
    }
}

#[test]
fn the_real_candidates_pass_their_trials() {
    for runtime in runtimes().into_iter().filter(|runtime| matches!(runtime.capabilities.units, Units::Cubes(_))) {
        let device = variant(runtime, "judged", |device| {
            with_cores(device);
            device.suits_library = runtime.capabilities.suits_library;
            device.max_shared_bytes =
                device.max_shared_bytes.min(if device.emulates_matrix_instructions { 12 << 10 } else { usize::MAX });
        });
        agree(&[device], [1e-2, 1e-2], "half precision", super::candidates::one_of_each);
        assert_eq!(dropped(device), [""; 0]);
        assert!(
            runtime_of(device)
                .unwrap()
                .verdicts
                .lock()
                .winners
                .values()
                .filter(|winners| winners.iter().any(Option::is_some))
                .count()
                >= 7
        );
    }
}
