//! Declares the library's exports.

/// Each entry is `VERSION name(arguments) -> type = Convention function;`, and defines a C function `name` and its
/// versioned symbol.
///
/// With `for argument`, the symbol passes a call on to the system's libibverbs if that argument is not one of weft's.
macro_rules! exports {
    ($($version:literal $name:ident($($argument:ident: $type:ty),*) $(for $subject:ident)? -> $answer:ty
        = $convention:ident $function:expr;)*) => {$(
        pub(crate) unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $answer {
            <$convention as $crate::boundary::Convention<_, _>>::run(|| {
                // SAFETY: C vouches for its arguments.
                $(let $argument = unsafe { $crate::boundary::Argument::<$type>::from_c($argument) }?;)*
                ($function)($($argument),*)
            })
        }

        mod $name {
            #[allow(unused_imports)]
            use super::*;

            #[unsafe(no_mangle)]
            unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $answer {
                type Function = unsafe extern "C-unwind" fn($($type),*) -> $answer;
                let function: Function = super::$name;
                // SAFETY: C vouches for its arguments, and the system's function of this name has this type.
                unsafe {
                    $(let function = match $crate::verbs::Subject::is_foreign($subject) {
                        true => $crate::loader::system(concat!(stringify!($name), "\0")).unwrap_or(function),
                        false => function,
                    };)?
                    function($($argument),*)
                }
            }

            std::arch::global_asm!(concat!(".symver ", stringify!($name), ", ", stringify!($name), "@@", $version));
        }
    )*};
}

pub(crate) use exports;
