//! The form in which a setting is declared.

/// Settings that belong together. A command takes whole groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Group {
    Model,
    Models,
    Hardware,
    Limits,
    Requests,
    Python,
    Server,
    Prompts,
    Batch,
    Deploy,
    Aws,
    Access,
    Logs,
}

impl Group {
    pub const ALL: &[Self] = &[
        Self::Model,
        Self::Models,
        Self::Hardware,
        Self::Limits,
        Self::Requests,
        Self::Python,
        Self::Server,
        Self::Prompts,
        Self::Batch,
        Self::Deploy,
        Self::Aws,
        Self::Access,
        Self::Logs,
    ];
    /// The groups of a server, and of the plan for one.
    pub const SERVING: &[Self] = &[
        Self::Model,
        Self::Models,
        Self::Hardware,
        Self::Limits,
        Self::Requests,
        Self::Python,
        Self::Server,
        Self::Access,
        Self::Logs,
    ];

    pub fn title(self) -> &'static str {
        match self {
            Self::Model => "Model",
            Self::Models => "Several models",
            Self::Hardware => "Hardware",
            Self::Limits => "Limits",
            Self::Requests => "Requests",
            Self::Python => "Python",
            Self::Server => "Server",
            Self::Prompts => "Prompts",
            Self::Batch => "Batch",
            Self::Deploy => "Deploy",
            Self::Aws => "AWS",
            Self::Access => "Access",
            Self::Logs => "Logs",
        }
    }
}

pub struct Declaration {
    pub group: Group,
    /// The field of `Settings`, from which the flag and our own variable take their names.
    pub field: &'static str,
    pub placeholder: &'static str,
    pub default: &'static str,
    pub doc: &'static [&'static str],
    /// Other programs' variables, strongest first.
    pub inherited: &'static [Variable],
}

pub struct Variable {
    pub name: &'static str,
    /// Spells the variable's value as the flag takes it. `None` if that value asks for nothing.
    pub translate: fn(&str) -> Option<String>,
}

/// How a setting's text is shown and read.
pub struct Kind<T> {
    pub placeholder: &'static str,
    /// Parses the setting's text. Its error says what the setting takes.
    pub parse: fn(&str) -> Result<T, String>,
}

/// The placeholder of a flag that needs no value.
pub const SWITCH: &str = "BOOL";
/// The placeholder of a value that is itself flags.
pub const FLAGS: &str = "FLAGS";
/// The placeholder of a value that is never shown.
pub const SECRET: &str = "SECRET";

impl Declaration {
    pub fn flag(&self) -> String {
        flag_for(self.field)
    }

    pub fn own_variable(&self) -> String {
        format!("PLIMSOLL_{}", self.field.to_uppercase())
    }

    /// Every variable's name, strongest first.
    pub fn variables(&self) -> Vec<String> {
        let inherited = self.inherited.iter().map(|variable| variable.name.to_owned());
        std::iter::once(self.own_variable()).chain(inherited).collect()
    }

    pub fn meaning(&self) -> String {
        self.doc.concat().trim().to_owned()
    }
}

/// A flag's name: `max-total-tokens` for `max_total_tokens` or `MAX_TOTAL_TOKENS`.
pub fn flag_for(name: &str) -> String {
    name.to_lowercase().replace('_', "-")
}

/// A field of `Settings`. An `Option`'s default is a description; any other is parsed.
pub trait Field<T>: Sized {
    fn given(value: T) -> Self;
    fn unset(default: &str, kind: &Kind<T>) -> Self;
}

impl<T> Field<T> for T {
    fn given(value: T) -> Self {
        value
    }

    fn unset(default: &str, kind: &Kind<T>) -> Self {
        (kind.parse)(default).expect("a declared default is valid")
    }
}

impl<T> Field<T> for Option<T> {
    fn given(value: T) -> Self {
        Some(value)
    }

    fn unset(_description: &str, _kind: &Kind<T>) -> Self {
        None
    }
}

/// Makes `Settings`, its reader and `DECLARATIONS` from entries of the form
/// `field: Type = KIND, "default", [VARIABLE, VARIABLE via translation];`.
macro_rules! declare {
    ($($group:ident {$(
        $(#[doc = $doc:literal])+
        $field:ident: $type:ty = $kind:expr, $default:literal,
            [$($variable:ident $(via $translate:expr)?),*];
    )+})+) => {
        pub struct Settings {
            $($($(#[doc = $doc])+ pub $field: $type,)+)+
        }

        impl Settings {
            fn read_each(given: &Given) -> Result<Self, Usage> {
                Ok(Self { $($($field: given.read(stringify!($field), $default, &$kind)?,)+)+ })
            }
        }

        pub const DECLARATIONS: &[Declaration] = &[$($(Declaration {
            group: Group::$group,
            field: stringify!($field),
            placeholder: $kind.placeholder,
            default: $default,
            doc: &[$($doc),+],
            inherited: &[$(Variable {
                name: stringify!($variable),
                translate: declare!(@translation $($translate)?),
            }),*],
        },)+)+];
    };
    (@translation) => { |text| Some(text.to_owned()) };
    (@translation $translate:expr) => { $translate };
}
pub(super) use declare;
