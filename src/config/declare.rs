//! Declares a struct of settings so that each field stands beside the setting that it is read from.

/// The struct, and its `build`, which returns `Self` or `Result<Self, E>`.
///
/// `build` runs the statements that it is given, and then each field's expression in order. A field without one takes
/// the variable of its name.
macro_rules! settings {
    (
        $(#[$attribute:meta])*
        pub struct $name:ident {
            $($(#[$doc:meta])* $visibility:vis $field:ident: $type:ty $(= $value:expr)?,)*
        }

        fn build($($parameter:ident: $parameter_type:ty),*) -> $outcome:ident $(<Self, $error:ty>)? {
            $($statements:tt)*
        }
    ) => {
        $(#[$attribute])*
        pub struct $name {
            $($(#[$doc])* $visibility $field: $type,)*
        }

        impl $name {
            pub(super) fn build($($parameter: $parameter_type),*) -> $outcome $(<Self, $error>)? {
                $($statements)*
                let built = Self { $($field $(: $value)?),* };
                $(let built = Ok::<Self, $error>(built);)?
                built
            }
        }
    };
}
pub(super) use settings;
