use std::fmt;

/// The discriminants are the ABI's status codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    Argument = 1,
    Handle = 2,
    Shape = 3,
    Dtype = 4,
    WrongDevice = 5,
    Bounds = 6,
    Overlap = 7,
    OutOfMemory = 8,
    Unsupported = 9,
    Unavailable = 10,
    Data = 11,
    Io = 12,
    Format = 13,
    NotFound = 14,
    State = 15,
    Busy = 16,
    Callback = 17,
    Backend = 18,
    DeviceLost = 19,
    Internal = 20,
}

/// Boxed, so that a `Result` costs a successful call one register.
#[derive(Debug)]
pub struct Error(Box<(ErrorKind, String)>);

pub type Result<T = (), E = Error> = std::result::Result<T, E>;

impl Error {
    #[cold]
    #[inline(never)]
    pub fn new(kind: ErrorKind, message: fmt::Arguments) -> Self {
        Self(Box::new((kind, message.to_string())))
    }

    pub fn kind(&self) -> ErrorKind {
        self.0.0
    }

    pub fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.0 = kind;
        self
    }

    /// Adds what to do about it.
    #[cold]
    pub fn advising(self, advice: impl fmt::Display) -> Self {
        Self::new(self.kind(), format_args!("{self}; {advice}"))
    }

    /// Says where the fault lies: in which argument, layer or file.
    #[cold]
    pub fn within(self, place: impl fmt::Display) -> Self {
        Self::new(self.kind(), format_args!("{place}: {self}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.1)
    }
}

pub trait Context {
    fn within(self, place: impl fmt::Display) -> Self;
}

impl<T> Context for Result<T> {
    #[inline(always)]
    fn within(self, place: impl fmt::Display) -> Self {
        self.map_err(|error| error.within(place))
    }
}

#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::base::Error::new($crate::base::ErrorKind::$kind, format_args!($($message)+))
    };
}

#[macro_export]
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        match $condition {
            true => {}
            false => return Err($crate::base::error!($kind, $($message)+)),
        }
    };
}
