//! Writing and deleting. Every body goes with a checksum for the server to check.

use std::time::Duration;

use aws_sdk_s3::types::{ChecksumAlgorithm, CompletedMultipartUpload, CompletedPart};
use bytes::Bytes;
use data_encoding::BASE64;
use itertools::Itertools;
use md5::{Digest, Md5};

use super::{Objects, bare};
use crate::{
    client::Deadline,
    fault::{Fault, Kind},
};

const WRITING: &str = "write objects";

#[derive(Clone)]
pub struct Payload {
    bytes: Bytes,
    sum: Sum,
}

/// Every server takes MD5. CRC-32C takes less than a twentieth of the time.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Checksum {
    Md5,
    Crc32c,
}

#[derive(Clone, Copy)]
enum Sum {
    Md5([u8; 16]),
    Crc32c(u32),
}

impl Payload {
    /// It hashes the bytes, so many of them block.
    pub fn new(bytes: impl Into<Bytes>, checksum: Checksum) -> Self {
        let bytes = bytes.into();
        let sum = match checksum {
            Checksum::Md5 => Sum::Md5(Md5::digest(&bytes).into()),
            Checksum::Crc32c => Sum::Crc32c(crc_fast::crc32_iscsi(&bytes)),
        };
        Self { bytes, sum }
    }

    pub fn of(bytes: impl Into<Bytes>) -> Self {
        Self::new(bytes, Checksum::Md5)
    }

    /// The header for an MD5, and that for a CRC.
    fn headers(&self) -> (Option<String>, Option<String>) {
        match self.sum {
            Sum::Md5(md5) => (Some(BASE64.encode(&md5)), None),
            Sum::Crc32c(crc) => (None, Some(BASE64.encode(&crc.to_be_bytes()))),
        }
    }
}

pub struct SentPart {
    receipt: CompletedPart,
    is_etag_its_md5: bool,
}

impl Objects {
    /// Gives the ETag, if the server says it.
    pub async fn put(&self, key: &str, payload: Payload) -> Result<Option<String>, Fault> {
        self.put_unless(None, key, payload).await
    }

    /// Fails if the key is taken, on servers that can tell.
    pub async fn put_new(&self, key: &str, payload: Payload) -> Result<Option<String>, Fault> {
        match self.put_unless(Some("*"), key, payload.clone()).await {
            Err(Fault { kind: Kind::Unsupported | Kind::Odd, .. }) => self.put(key, payload).await,
            put => put,
        }
    }

    async fn put_unless(
        &self,
        etag: Option<&str>,
        key: &str,
        payload: Payload,
    ) -> Result<Option<String>, Fault> {
        let request = self.clients.patient.put_object().bucket(&self.at.bucket).key(key);
        let (md5, crc) = payload.headers();
        let request =
            request.set_if_none_match(etag.map(str::to_owned)).set_content_md5(md5).set_checksum_crc32_c(crc);
        // The signature covers the checksum, which spares a second hash of the body.
        let request = request.body(payload.bytes.into()).customize().disable_payload_signing();
        self.ask(WRITING, request.send(), |answer| Ok(bare(answer.e_tag()))).await
    }

    /// Gives the upload's id.
    pub async fn begin_parts(&self, key: &str, checksum: Checksum) -> Result<String, Fault> {
        let request = self.clients.quick.create_multipart_upload().bucket(&self.at.bucket).key(key);
        let request = request
            .set_checksum_algorithm((checksum == Checksum::Crc32c).then_some(ChecksumAlgorithm::Crc32C))
            .send();
        self.ask(WRITING, request, |answer| answer.upload_id.ok_or("gives an upload no id")).await
    }

    /// Parts are numbered from 1.
    pub async fn put_part(
        &self,
        key: &str,
        id: &str,
        number: i32,
        payload: Payload,
    ) -> Result<SentPart, Fault> {
        let request = self.clients.patient.upload_part().bucket(&self.at.bucket).key(key).upload_id(id);
        let (md5, crc) = payload.headers();
        let request = request
            .part_number(number)
            .set_content_md5(md5)
            .set_checksum_crc32_c(crc.clone())
            .body(payload.bytes.into());
        let sent = self.ask(WRITING, request.customize().disable_payload_signing().send(), |answer| {
            let etag = answer.e_tag.ok_or("gives a part no ETag")?;
            let is_etag_its_md5 = match (payload.sum, bare(Some(&etag))) {
                (Sum::Md5(md5), Some(etag)) => etag.eq_ignore_ascii_case(&hex::encode(md5)),
                _ => false,
            };
            let receipt =
                CompletedPart::builder().part_number(number).e_tag(etag).set_checksum_crc32_c(crc).build();
            Ok(SentPart { receipt, is_etag_its_md5 })
        });
        sent.await
    }

    /// Whether the server refuses a part with a wrong CRC, and takes it with the right one.
    pub async fn checks_crcs(&self, key: &str, id: &str) -> Result<bool, Fault> {
        let right = Payload::new(&b"trial"[..], Checksum::Crc32c);
        match self.put_part(key, id, 1, Payload { bytes: Bytes::from_static(b"error"), ..right }).await {
            Ok(_) => Ok(false),
            Err(Fault { kind: Kind::Odd, .. }) => self.put_part(key, id, 1, right).await.map(|_| true),
            Err(fault) => Err(fault),
        }
    }

    pub async fn join_parts(
        &self,
        key: &str,
        id: &str,
        parts: Vec<SentPart>,
    ) -> Result<Option<String>, Fault> {
        // Not every server checks a part's MD5. Where ETags are MD5s, they tell what arrived.
        if !parts.iter().map(|part| part.is_etag_its_md5).all_equal() {
            return self.health().note(Err(Fault::odd(&self.at, "received other bytes than were sent")));
        }
        let parts = parts.into_iter().map(|part| part.receipt).collect();
        let request = self.clients.patient.complete_multipart_upload().bucket(&self.at.bucket).key(key);
        let parts = CompletedMultipartUpload::builder().set_parts(Some(parts)).build();
        self.ask(WRITING, request.upload_id(id).multipart_upload(parts).send(), |answer| {
            Ok(bare(answer.e_tag()))
        })
        .await
    }

    pub async fn drop_parts(&self, key: &str, id: &str) -> Result<(), Fault> {
        let request =
            self.clients.quick.abort_multipart_upload().bucket(&self.at.bucket).key(key).upload_id(id);
        match self.ask("abort uploads", request.send(), |_| Ok(())).await {
            Err(Fault { kind: Kind::NoSuchUpload | Kind::NoSuchKey, .. }) => Ok(()),
            dropped => dropped,
        }
    }

    /// It is sent once: if a second try succeeded, the first could still take a later upload.
    /// It is not sent at all if it would be signed after the uptime `signed_by`.
    pub async fn delete(&self, key: &str, signed_by: Duration) -> Result<(), Fault> {
        let request = self.clients.once.delete_object().bucket(&self.at.bucket).key(key);
        let request = request.customize().interceptor(Deadline(signed_by)).send();
        match self.ask("delete objects", request, |_| Ok(())).await {
            Err(Fault { kind: Kind::NoSuchKey, .. }) => Ok(()),
            deleted => deleted,
        }
    }
}
