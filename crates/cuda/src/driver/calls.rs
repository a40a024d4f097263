//! Functions of a library that is loaded by the name that we choose.

/// Declares `Calls`, with a field for each function. The types must be those of NVIDIA's header.
macro_rules! calls {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[expect(non_snake_case, reason = "these are the library's names")]
        struct Calls { $($name: unsafe extern "C" fn($($argument),*) -> $result,)* }

        impl Calls {
            /// Loads a library and finds its functions. It is never unloaded, since it may have
            /// threads of its own.
            fn load(file: &str) -> Result<Self, String> {
                let cause = |error: libloading::Error| {
                    std::error::Error::source(&error).unwrap_or(&error).to_string()
                };
                // SAFETY: it is NVIDIA's library, and the types are the declarer's promise.
                unsafe {
                    let library = libloading::Library::new(file).map_err(cause)?;
                    let library = std::mem::ManuallyDrop::new(library);
                    Ok(Self { $($name: *library.get(stringify!($name)).map_err(cause)?,)* })
                }
            }
        }
    };
}

pub(super) use calls;
