//! The demo's node processes, and commands run against them.

use std::{
    ffi::OsStr,
    fs::File,
    path::{Path, PathBuf},
    process::{Output, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use surety_proto::text::printable;
use tempfile::TempDir;
use tokio::{
    net::TcpListener,
    process::{Child, Command},
    task::JoinSet,
};

const START_WITHIN: Duration = Duration::from_secs(60);
const BUCKET_KEY: &str = "demo";

pub struct Rack {
    nodes: Vec<(String, Child)>,
    servers: JoinSet<std::io::Result<()>>,
    /// Of the bucket.
    secret: String,
    scratch: TempDir,
    narrates: bool,
}

impl Rack {
    pub fn new(narrates: bool) -> Result<Self> {
        let scratch = tempfile::Builder::new()
            .prefix("surety-demo-")
            .tempdir_in(std::env::temp_dir().canonicalize()?)?;
        let secret = format!("{:032x}", rand::random::<u128>());
        Ok(Self { nodes: Vec::new(), servers: JoinSet::new(), secret, scratch, narrates })
    }

    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    pub fn data(&self, node: &str) -> PathBuf {
        self.scratch().join(node)
    }

    pub fn say(&self, text: &str) {
        if self.narrates {
            let _ = crate::print(format!("{text}\n\n").as_bytes());
        }
    }

    /// The user's own settings must not lead a demo command to a real node or bucket.
    fn command(&self, node: &str) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        for (name, _) in std::env::vars_os().filter(|(name, _)| {
            [&b"SURETY_"[..], b"AWS_"].iter().any(|ours| name.as_encoded_bytes().starts_with(ours))
        }) {
            command.env_remove(name);
        }
        command.envs([
            ("AWS_ACCESS_KEY_ID", BUCKET_KEY),
            ("AWS_SECRET_ACCESS_KEY", &self.secret),
            ("AWS_REGION", "us-east-1"),
        ]);
        command.arg("--data").arg(self.data(node)).stdin(Stdio::null()).kill_on_drop(true);
        Ok(command)
    }

    /// Starts an S3 server with one bucket, and gives its endpoint.
    pub async fn serve_bucket(&mut self, bucket: &str) -> Result<String> {
        let (root, secret) = (self.scratch().join("s3"), self.secret.clone());
        tokio::fs::create_dir_all(root.join(bucket)).await?;
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let endpoint = format!("http://{}", listener.local_addr()?);
        self.servers.spawn(async move { super::server::serve(listener, &root, (BUCKET_KEY, &secret)).await });
        Ok(endpoint)
    }

    /// `words` are `node` or `s3 run`, and any flags.
    pub async fn start(&mut self, name: &str, site: &str, words: &[&str]) -> Result<()> {
        let mut command = self.command(name)?;
        command.args(words).args(["--name", name, "--site", site]);
        command.args(["--api", "127.0.0.1:0", "--peer", "127.0.0.1:0", "--metrics", "127.0.0.1:0"]);
        // Real rot raises no file-system event, and neither should the planted one.
        command.args(["--watch", "false"]);
        self.launch(name, command).await
    }

    /// Starts the control plane over the nodes, and gives the address of its pages and their token.
    pub async fn serve(&mut self) -> Result<(String, String)> {
        let (mut command, data) = (self.command("serve")?, self.data("serve"));
        command
            .args(["serve", "--listen", "127.0.0.1:0", "--from"])
            .args(self.nodes.iter().map(|(name, _)| self.data(name)));
        self.launch("serve", command).await?;
        let read =
            async |file| tokio::fs::read_to_string(data.join(file)).await.map(|text| text.trim().to_owned());
        Ok((
            format!("http://{}", read(surety_proto::door::API_ADDRESS_FILE).await?),
            read(surety_proto::door::API_KEY_FILE).await?,
        ))
    }

    async fn launch(&mut self, name: &str, mut command: Command) -> Result<()> {
        let log = self.scratch().join(format!("{name}.log"));
        let mut node = command.stderr(File::create(&log)?).spawn()?;
        let ready = async {
            while !self.data(name).join(surety_proto::door::API_ADDRESS_FILE).exists() {
                if node.try_wait()?.is_some() {
                    bail!("{name} did not start: {}", tokio::fs::read_to_string(&log).await?.trim());
                }
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            Ok(())
        };
        tokio::time::timeout(START_WITHIN, ready)
            .await
            .with_context(|| format!("{name} did not start"))??;
        self.nodes.push((name.to_owned(), node));
        Ok(())
    }

    /// Exit codes 3 and 4, for findings and refusals, are part of the story.
    async fn run(&self, node: &str, arguments: &[&OsStr]) -> Result<Output> {
        let output = self.command(node)?.args(arguments).output().await?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(
            matches!(output.status.code(), Some(0 | 3 | 4)),
            "on {node}: {}",
            complaint.trim().trim_start_matches("error: ")
        );
        Ok(output)
    }

    pub async fn json(&self, node: &str, arguments: &[&OsStr]) -> Result<serde_json::Value> {
        Ok(serde_json::from_slice(
            &self.run(node, &[arguments, &[OsStr::new("--json")]].concat()).await?.stdout,
        )?)
    }

    /// Runs a command for the user to see, and gives its exit code.
    pub async fn show(&self, node: &str, arguments: &[&OsStr]) -> Result<i32> {
        let output = self.run(node, arguments).await?;
        let typed = printable(arguments.join(OsStr::new(" ")).as_encoded_bytes());
        let lines = String::from_utf8_lossy(&output.stdout)
            .lines()
            .map(|line| format!("\n   {line}").trim_end_matches(' ').to_owned())
            .collect::<String>();
        self.say(&format!("   {node}$ surety {typed}{lines}"));
        Ok(output.status.code().unwrap_or_default())
    }

    /// The nodes go before their files do.
    pub async fn stop(mut self) {
        for (_, node) in &mut self.nodes {
            let _ = node.kill().await;
        }
        self.servers.shutdown().await;
    }
}
