//! The steps that make views, and that move selections.

use tensorferry_core::{DType, Selection};

use super::model::{Item, Model};
use super::step::Action;
use crate::check::{Verdict, same_bytes};

impl Model<'_> {
    pub(super) async fn select(&mut self, action: Action, slot: usize, source: usize) -> Verdict {
        let Some(Item { tensor, bytes, is_sure }) = self.slots[source].clone() else {
            return Ok(());
        };
        let width = (tensor.dtype().bits() / 8) as usize;
        let rows = self.random_range(bytes.len() / width);
        let view = tensor.view_rows(rows.start as u64..rows.end as u64)?;
        let viewed = &bytes[rows.start * width..rows.end * width];
        if action == Action::View {
            self.slots[slot] = Some(Item { tensor: view, bytes: viewed.to_vec(), is_sure });
            return Ok(());
        }
        let parts = [view.select().step_by(0, -2)?, tensor.select().step_by(0, 3)?];
        let selection = Selection::concat(0, parts)?;
        let elements = viewed.chunks(width).rev().step_by(2).chain(bytes.chunks(width).step_by(3));
        let expected: Vec<_> = elements.flatten().copied().collect();
        if self.random.bool() {
            let made = self.attempts.make(selection.to_device(self.stage.device)).await?;
            self.put(slot, made, expected, is_sure);
        } else if let Some(host) = self.attempts.make(selection.to_host(self.stage.device)).await? {
            same_bytes(host.as_bytes(), &expected)?;
        }
        Ok(())
    }

    pub(super) async fn scatter(&mut self, slot: usize, source: usize) -> Verdict {
        let Some(source) = self.slots[source].clone().filter(|_| source != slot) else {
            return Ok(());
        };
        let Some((mut tensor, mut bytes, is_sure)) = self.take_writable(slot).await? else {
            return Ok(());
        };
        let width = (tensor.dtype().bits() / 8) as usize;
        let count = (bytes.len().min(source.bytes.len()) / width).min(40);
        let spacing = bytes.len() / width / count.max(1);
        let mut indices: Vec<_> =
            (0..count).map(|n| n * spacing + self.random.usize(..spacing)).collect();
        self.random.shuffle(&mut indices);
        let rows = source.tensor.reinterpret(DType::U8)?.view_rows(..(count * width) as u64)?;
        let rows = rows.reinterpret(tensor.dtype())?.select();
        let outcome = self.attempts.make(tensor.scatter_rows(&indices, rows)).await?;
        for (index, row) in indices.iter().zip(source.bytes.chunks(width)) {
            bytes[index * width..][..width].copy_from_slice(row);
        }
        // One that has not ended may have written any of its rows, or failed the tensor.
        let tensor = outcome.map(|()| tensor.freeze());
        self.put(slot, tensor, bytes, is_sure && source.is_sure);
        Ok(())
    }
}
