//! The one error type. It is cheap to clone, because a failed tensor hands it to every later result.

mod origin;

pub(crate) use origin::{CellCall, CellIdentity, Line, Operation, Origin};
use std::fmt;
use std::sync::Arc;

/// The result of anything that reads a tensor or changes state.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The broad cause of an [`Error`], for programs that handle some causes and report the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Shapes or axes do not fit the operation.
    Shape,
    /// An element type does not fit the operation.
    DType,
    /// An index lies outside its axis.
    Index,
    /// An argument or an element has a value that the operation refuses.
    Value,
    /// A tensor is too large, or memory ran out.
    Memory,
    /// A device is unknown or missing, or tensors are on different devices.
    Device,
    /// A gradient cannot be computed.
    Gradient,
    /// A value was used where compiled code cannot follow it.
    Compile,
    /// The operating system refused to read or write a file. Its [`std::io::Error`] is the `source`.
    Io,
    /// A file is damaged, or does not hold what was asked for.
    Format,
    /// The ranks of a job disagree, or one has ended or does not answer.
    Distributed,
    /// The user's own code failed: it gave [`Error::other`], or panicked on a worker thread.
    Other,
}

/// What went wrong: the cause, and where they are known the operation, its operands, the cell and the caller's line.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    context: Option<(Origin, String)>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

// Nothing changes an error.
impl std::panic::RefUnwindSafe for Details {}

impl Error {
    #[cold]
    #[inline(never)]
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, message: message.into(), context: None, source: None }))
    }

    /// What could not be done, and the operating system's reason.
    pub(crate) fn io(failure: impl fmt::Display, cause: std::io::Error) -> Self {
        Self::caused(ErrorKind::Io, format!("{failure}: {cause}"), cause.into())
    }

    fn caused(kind: ErrorKind, message: String, cause: Box<dyn std::error::Error + Send + Sync>) -> Self {
        Self(Arc::new(Details { kind, message, context: None, source: Some(cause.into()) }))
    }

    /// Says where the error arose, unless it already does.
    pub(crate) fn at(self, context: impl FnOnce() -> (Origin, String)) -> Self {
        match self.0.context {
            Some(_) => self,
            None => self.with_context(context()),
        }
    }

    #[cold]
    fn with_context(self, context: (Origin, String)) -> Self {
        Self(Arc::new(Details { context: Some(context), ..Details::clone(&self.0) }))
    }

    /// Says what the message is about.
    pub(crate) fn prefixed(self, subject: &dyn fmt::Display) -> Self {
        Self(Arc::new(Details { message: format!("{subject}: {}", self.0.message), ..Details::clone(&self.0) }))
    }

    /// Says that the error arose in the public function that the caller is.
    #[track_caller]
    pub(crate) fn during(self, operation: &'static str) -> Self {
        let _operation = Operation::enter(operation);
        self.at(|| (Origin::current(), String::new()))
    }

    /// An error of your own, or a message, to give from a function that the library calls. It comes back as the `source`.
    pub fn other(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        let cause = cause.into();
        Self::caused(ErrorKind::Other, cause.to_string(), cause)
    }

    /// The broad cause.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }
}

/// Builds an [`Error`] from the name of an [`ErrorKind`] and a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an [`error!`] from the function unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::error!($kind, $($message)+).into());
        }
    };
}

pub(crate) use {ensure, error};

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((origin, operands)) = &self.0.context else { return f.write_str(&self.0.message) };
        write!(f, "{}: {}", origin.operation, self.0.message)?;
        if !operands.is_empty() {
            write!(f, "\n  operands: {operands}")?;
        }
        if let Some(cell) = &origin.cell {
            write!(f, "\n  in cell: {cell}")?;
        }
        write!(f, "\n  at {}", origin.location)
    }
}

// `main` and `unwrap` print `Debug`, so it is the readable form too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

/// Warns through `log`, or on standard error if the program has set up no logger.
pub(crate) fn warn(message: &str) {
    if log::max_level() == log::LevelFilter::Off {
        _ = std::io::Write::write_all(&mut std::io::stderr(), format!("sporecast: warning: {message}\n").as_bytes());
    } else {
        log::warn!("{message}");
    }
}
