//! The thread that makes every call of MPI, in the order in which collectives were posted, and the way to it.
//!
//! Any failure is final: ranks that have lost step could otherwise add up numbers that do not belong together.

use super::wire::{self, Header, Wire};
use super::{Array, Device, World};
use crate::dtype::Number;
use crate::error::{Error, Result, error};
use crate::ir::{Collective, Type};
use mpi::Threading;
use parking_lot::Mutex;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{JoinHandle, Thread};
use std::time::{Duration, Instant};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1800);
/// How long a rank that has failed leaves the others to find that out by themselves.
const GRACE: Duration = Duration::from_secs(10);

static LINK: OnceLock<Link> = OnceLock::new();
/// What the MPI thread has found, and so every rank.
static DISAGREEMENT: OnceLock<Error> = OnceLock::new();
static TIMEOUT: OnceLock<Error> = OnceLock::new();

struct Link {
    /// `None` says that the process is ending.
    jobs: Sender<Option<Job>>,
    thread: Thread,
    handle: Mutex<Option<JoinHandle<()>>>,
    timeout: Duration,
}

type Finish = Box<dyn FnOnce(Result<&mut Wire>) + Send>;

struct Job {
    /// The ranks that must come with this header too.
    peers: Vec<usize>,
    header: Header,
    /// It gets the wire, if they have.
    finish: Finish,
}

/// An exchange under way.
pub(super) struct Ticket<T> {
    purpose: &'static str,
    reply: Receiver<Result<T>>,
}

fn timeout() -> Result<Duration> {
    let Some(text) = std::env::var("SPORECAST_TIMEOUT").ok().filter(|text| !text.is_empty()) else {
        return Ok(DEFAULT_TIMEOUT);
    };
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.ok_or_else(|| error!(Value, "SPORECAST_TIMEOUT is `{text}`, not a number of seconds"))
}

fn gone() -> Error {
    error!(Distributed, "the connection to the other ranks has ended")
}

/// Called once.
pub(super) fn connect() -> Result<World> {
    let (timeout, (jobs, queue), (greeting, greeted)) = (timeout()?, channel(), channel());
    let handle = std::thread::Builder::new().name("sporecast-mpi".into()).spawn(move || serve(&greeting, &queue));
    let handle = handle.map_err(|cause| error!(Distributed, "cannot start a thread for MPI: {cause}"))?;
    let world = greeted.recv().map_err(|_| gone())??;
    _ = LINK.set(Link { jobs, thread: handle.thread().clone(), handle: Some(handle).into(), timeout });
    leave_at_exit();
    Ok(world)
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn leave_at_exit() {
    use libc::{c_int, c_void};
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn handler(status: c_int, _: *mut c_void) {
        leave(status != 0);
    }
    // SAFETY: the handler lives as long as the process, does not unwind and ignores its argument.
    unsafe { on_exit(handler, std::ptr::null_mut()) };
}

/// Other C libraries do not tell a handler the status.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn leave_at_exit() {
    extern "C" fn handler() {
        leave(false);
    }
    // SAFETY: the handler lives as long as the process, and does not unwind.
    unsafe { libc::atexit(handler) };
}

/// Waits for the other ranks to end too. One that waits in a collective instead gets an error.
fn leave(has_failed: bool) {
    // The launcher ends a job of which one process goes without a word.
    let Some(link) = LINK.get().filter(|_| TIMEOUT.get().is_none()) else { return };
    _ = link.jobs.send(None);
    let (Some(handle), start) = (link.handle.lock().take(), Instant::now()) else { return };
    while has_failed && !handle.is_finished() {
        if start.elapsed() > GRACE {
            return;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    _ = handle.join();
}

fn serve(greeting: &Sender<Result<World>>, queue: &Receiver<Option<Job>>) {
    let own_universe = mpi::initialize_with_threading(Threading::Funneled);
    if own_universe.is_none() && (mpi::is_finalized() || mpi::environment::threading_support() != Threading::Multiple) {
        let cause = "the program has initialised MPI itself, which must then be running with `Threading::Multiple`";
        _ = greeting.send(Err(error!(Distributed, "{cause}")));
        return;
    }
    let (mut wire, world) = Wire::open();
    _ = greeting.send(Ok(world));
    while let Ok(Some(Job { peers, header, finish })) = queue.recv() {
        let agreement = DISAGREEMENT.get().cloned().map_or_else(|| wire.agree(&peers, &header), Err);
        finish(agreement.map(|()| &mut wire).map_err(|error| DISAGREEMENT.get_or_init(|| error).clone()));
    }
    if DISAGREEMENT.get().is_none() && !mpi::is_finalized() {
        _ = wire.agree(&Vec::from_iter(0..world.size), &Header::of_the_end());
    }
}

fn submit<T: Send + 'static>(
    purpose: &'static str,
    peers: Vec<usize>,
    header: Header,
    work: impl FnOnce(&mut Wire) -> T + Send + 'static,
) -> Result<Ticket<T>> {
    DISAGREEMENT.get().or(TIMEOUT.get()).cloned().map_or(Ok(()), Err)?;
    let (answer, reply) = channel();
    let job = Job { peers, header, finish: Box::new(move |wire| _ = answer.send(wire.map(work))) };
    LINK.get().ok_or_else(gone)?.jobs.send(Some(job)).map_err(|_| gone())?;
    Ok(Ticket { purpose, reply })
}

/// Starts a collective among these ranks. `sent` is row-major and on the host, and stands for an operand of the type `ty`.
pub(super) fn post(collective: Collective, members: Vec<usize>, ty: &Type, sent: Array) -> Result<Ticket<Array>> {
    let mut received = Array::filled(Device::CPU, Number::Int(0), collective.exchange.infer(&sent.ty)?)?.copied()?;
    submit(collective.purpose, members.clone(), Header::of(collective, ty), move |wire| {
        wire.among(members).transfer(collective.exchange, &sent, &mut received);
        received
    })
}

/// Starts to swap bytes with each of some ranks.
pub(super) fn post_bytes(purpose: &'static str, letters: Vec<(usize, Vec<u8>)>) -> Result<Ticket<Vec<Vec<u8>>>> {
    let (peers, letters): (Vec<_>, Vec<_>) = letters.into_iter().unzip();
    submit(purpose, peers.clone(), Header::of_bytes(purpose), move |wire| wire.swap_bytes(&peers, &letters))
}

impl<T> Ticket<T> {
    pub fn wait(self) -> Result<T> {
        let link = LINK.get().ok_or_else(gone)?;
        wire::WAITERS.fetch_add(1, Relaxed);
        link.thread.unpark();
        let outcome = self.reply.recv_timeout(link.timeout);
        wire::WAITERS.fetch_sub(1, Relaxed);
        outcome.unwrap_or_else(|_| {
            let (purpose, timeout) = (self.purpose, link.timeout);
            let error = error!(
                Distributed,
                "the other ranks have not come to {purpose} within {timeout:?}; if they are only slow, raise SPORECAST_TIMEOUT"
            );
            Err(TIMEOUT.get_or_init(|| error).clone())
        })
    }
}
