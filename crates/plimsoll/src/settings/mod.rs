//! Settings: each is a flag and one or more environment variables.

mod declaration;
mod export;
mod foreign;
mod given;
mod kinds;
pub mod listing;
mod per_model;
mod table;

pub use declaration::Group;
pub use export::field_of;
pub use foreign::Remark;
pub use given::{Choice, Environment, Given, Usage, environment, flags};
pub use kinds::{Device, Rounding, parse_time};
pub use per_model::field_of_key;
pub use table::Settings;

impl Given {
    /// What to say at start-up about the variables that are set and not obeyed.
    pub fn remarks(&self) -> Vec<Remark> {
        let overridden = self.overridden().map(Remark::Warning);
        overridden.chain(foreign::review(&self.environment)).collect()
    }
}
