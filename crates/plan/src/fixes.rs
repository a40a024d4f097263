//! Ways to make a model fit. Each is offered only if planning it succeeds.

use ir::{Float, Quantization};
use serde::Serialize;

use crate::bytes::MIB;
use crate::fit::fit;
use crate::{Bytes, Host, Plan, Quantize, Subject, Wishes};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Fix {
    pub summary: String,
    /// Added to the same command, these make it fit.
    pub flags: Vec<String>,
}

pub fn find(subject: Subject, wishes: &Wishes, host: Host, failed: &Plan) -> Vec<Fix> {
    let fitting = |wishes: &Wishes| fit(subject, wishes, host).ok().filter(|plan| plan.fits);
    let mut fixes = Vec::new();
    let mut offer = |summary: String, flags: Vec<String>| fixes.push(Fix { summary, flags });
    let changes = [
        (None, Vec::new(), wishes.clone()),
        (
            Some("use 16-bit weights"),
            vec!["--dtype", "bfloat16"],
            Wishes { dtype: Some(Float::Bfloat16), ..wishes.clone() },
        ),
        (
            Some("quantize the weights to int8"),
            vec!["--quantize", "int8"],
            Wishes { quantize: Quantize::To(Quantization::Int8), ..wishes.clone() },
        ),
    ];
    for (summary, flags, changed) in changes {
        let mut flags: Vec<_> = flags.into_iter().map(str::to_owned).collect();
        if let (Some(summary), Some(_)) = (summary, fitting(&changed)) {
            offer(summary.to_owned(), flags);
            continue;
        }
        let unset = Wishes { max_input_tokens: None, max_total_tokens: None, ..changed.clone() };
        let Some(Plan { limits, .. }) = fitting(&unset) else { continue };
        let (input, total) = (limits.max_input_tokens, limits.max_total_tokens);
        // Asking for a limit can cost a little more than being given it.
        let shorter = (total / 2..=total).rev().step_by(total.div_ceil(64)).find_map(|total| {
            let input = input.min(wishes.max_input_tokens.unwrap_or(input)).min(total - 1);
            let (max_input_tokens, max_total_tokens) = (Some(input), Some(total));
            let asked = Wishes { max_input_tokens, max_total_tokens, ..changed.clone() };
            fitting(&asked).map(|_| (input, total))
        });
        let Some((input, total)) = shorter else { continue };
        flags.extend(["--max-input-tokens".into(), input.to_string()]);
        flags.extend(["--max-total-tokens".into(), total.to_string()]);
        let lead = summary.map_or(String::new(), |summary| format!("{summary} and "));
        offer(format!("{lead}limit requests to {total} tokens"), flags);
    }
    let needed = failed.host.planned_bytes;
    let flags = vec!["--memory".into(), format!("{}MiB", needed.div_ceil(MIB))];
    offer(format!("run where there is at least {} of memory", Bytes(needed)), flags);
    fixes
}
