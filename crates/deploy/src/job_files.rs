//! A transform job's files, which are looked at before it is paid for.

use std::collections::HashSet;

use aws::{Bucket, Url};

use crate::{Error, Result, Transform};

/// The most objects that are listed of the input, and of the output.
const MAX_FILES: usize = 100_000;
/// SageMaker names each answer's file as its input is named below the input's folder, and adds this.
const ANSWERS: &str = ".out";

/// Checks that the job has input for its instances. SageMaker would find a problem only once the
/// instances have started.
pub fn check_input(job: &Transform, instances: u32) -> Result<()> {
    let Url { bucket, key } = &job.input;
    let count = || {
        let bucket = Bucket::open(bucket)?;
        let is_file = !job.input.is_folder() && bucket.head(key)?.is_some();
        Ok::<_, aws::Error>(if is_file { 1 } else { bucket.list(key, instances as usize)?.len() })
    };
    match count() {
        Ok(0) => return Err(Error(format!("--input is {}, which holds no file", job.input))),
        Ok(files) if files < instances as usize => tracing::warn!(
            "each file goes to one instance, and there are {files} for {instances}; split them, \
             or lower --count"
        ),
        Ok(_) => {}
        // The job's role may read what its user may not.
        Err(cause) => tracing::warn!("the input is not checked: {cause}"),
    }
    Ok(())
}

/// Refuses a job that would overwrite earlier answers, which SageMaker does without a warning.
pub fn check_output(job: &Transform) -> Result<()> {
    if job.replaces {
        return Ok(());
    }
    let problem = match earlier_answers(job) {
        Ok(None) => return Ok(()),
        Ok(Some(name)) => format!("{} already exists", job.output.join(&name)),
        Err(cause) => format!("it is unknown whether {} holds answers ({cause})", job.output),
    };
    Err(Error(format!("{problem}; give another --output, or --force to replace earlier answers")))
}

/// The name of a file that the job would write over, if there is one.
fn earlier_answers(job: &Transform) -> Result<Option<String>> {
    let (input, output) = (&job.input, &job.output);
    let is_file = || Ok::<_, Error>(Bucket::open(&input.bucket)?.head(&input.key)?.is_some());
    if !input.is_folder() && is_file().unwrap_or(false) {
        let name = format!("{}{ANSWERS}", input.key.rsplit('/').next().unwrap_or_default());
        return Ok(Bucket::open(&output.bucket)?.head(&output.join(&name).key)?.map(|_| name));
    }
    let mut answers = names_below(output)?;
    answers.retain(|name| name.ends_with(ANSWERS));
    // If the input cannot be listed, any of the answers may belong to it.
    if let Some(Ok(inputs)) = (!answers.is_empty()).then(|| names_below(&input.join(""))) {
        let written: HashSet<_> = inputs.into_iter().map(|name| name + ANSWERS).collect();
        answers.retain(|name| written.is_empty() || written.contains(name));
    }
    Ok(answers.into_iter().next())
}

fn names_below(folder: &Url) -> Result<Vec<String>> {
    let objects = Bucket::open(&folder.bucket)?.list(&folder.key, MAX_FILES)?;
    if objects.len() > MAX_FILES {
        return Err(Error(format!("{folder} has over {MAX_FILES} files")));
    }
    Ok(objects.iter().map(|it| it.key.get(folder.key.len()..).unwrap_or("").into()).collect())
}
