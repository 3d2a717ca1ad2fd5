//! Blocks under a budget.

use std::panic::{AssertUnwindSafe, catch_unwind};

use candle_core::{DType, Device, IndexOp, Module, Result, Tensor};
use candle_nn::{Linear, VarBuilder, linear};
use tensorferry_candle::{Bridge, Offloaded};

use crate::support::*;

const LAYERS: usize = 8;

struct Rig {
    saved: Saved,
    bridge: Bridge,
    device: Device,
    width: usize,
}

/// A stack of linear layers on each device, under a budget of so many layers and a half.
fn rigs(layers: usize) -> impl Iterator<Item = Rig> {
    devices().into_iter().map(move |device| {
        let width = width(&device);
        let layer = |it| {
            [
                (format!("{it}.weight"), noise(&[width, width])),
                (format!("{it}.bias"), noise(&[width])),
            ]
        };
        let bridge = bridge(&device, (4 * layers + 2) * width * width);
        Rig { saved: save((0..LAYERS).flat_map(layer)), bridge, device, width }
    })
}

impl Rig {
    fn vb(&self) -> VarBuilder<'static> {
        self.bridge.var_builder(&self.saved.checkpoint, DType::F32)
    }

    fn plain(&self) -> Vec<Linear> {
        let vb = VarBuilder::from_tensors(self.saved.tensors.clone(), DType::F32, &self.device);
        self.stack(vb, 0..LAYERS).unwrap()
    }

    fn stack(&self, vb: VarBuilder, layers: std::ops::Range<usize>) -> Result<Vec<Linear>> {
        layers.map(|it| linear(self.width, self.width, vb.pp(it))).collect()
    }

    fn offloaded(&self) -> Vec<Offloaded<Linear>> {
        let vb = self.vb();
        let layer = |it| Offloaded::new(vb.pp(it), |vb| linear(self.width, self.width, vb));
        (0..LAYERS).map(layer).collect::<Result<_>>().unwrap()
    }

    fn input(&self) -> Tensor {
        noise(&[self.width, self.width]).to_device(&self.device).unwrap()
    }
}

fn through(layers: &[impl Module], x: &Tensor) -> Result<Tensor> {
    layers.iter().try_fold(x.clone(), |x, layer| layer.forward(&x)?.tanh())
}

#[test]
fn layers_stream_through_the_budget_and_are_prefetched() -> Result<()> {
    for rig in rigs(4) {
        let layers = rig.offloaded();
        let x = rig.input();
        let outputs: Vec<_> = (0..12).map(|_| through(&layers, &x)).collect::<Result<_>>()?;
        let expected = through(&rig.plain(), &x)?;
        outputs.iter().for_each(|output| assert_same(output, &expected));
        assert_has_swapped(&rig.bridge);
        assert!(rig.bridge.device().stats().prefetches > 0);
        drop(layers);
        rig.bridge.device().sync_all().wait().unwrap();
        assert_eq!(rig.bridge.device().stats().leased, 0);
    }
    Ok(())
}

#[test]
fn a_model_that_fits_moves_once_and_can_sleep() -> Result<()> {
    for rig in rigs(2 * LAYERS) {
        let layers = rig.offloaded();
        let x = rig.input();
        let expected = through(&rig.plain(), &x)?;
        let device = rig.bridge.device();
        assert_same(&through(&layers, &x)?, &expected);
        assert_eq!(device.stats().bytes_to_device, rig.saved.checkpoint.byte_len());
        rig.bridge.release();
        device.sleep().wait().unwrap();
        assert_eq!(device.stats().reserved, 0);
        device.wake().wait().unwrap();
        assert_same(&through(&layers, &x)?, &expected);
    }
    Ok(())
}

#[test]
fn a_weight_that_escapes_its_block_gives_errors_and_no_other_bytes() -> Result<()> {
    for rig in rigs(2) {
        let layers = rig.offloaded();
        let escaped = layers[0].run(|layer| Ok(layer.weight().clone()))?;
        let x = rig.input();
        through(&layers, &x)?;
        let ids = Tensor::new(&[1u32], &rig.device)?;
        let ones = Tensor::ones(rig.width, DType::F32, &rig.device)?;
        let uses = |w: &Tensor| {
            [
                Ok(w.clone()),
                w.copy(),
                w.t().and_then(|it| it.contiguous()),
                w.i(3..5),
                w.matmul(&x),
                x.matmul(w),
                w.matmul(w),
                w + w,
                w + &x,
                w * 2.0,
                w.exp(),
                w.sum_all(),
                w.argmax(1),
                w.to_dtype(DType::F16),
                w.index_select(&ids, 0),
                w.ge(&x),
                Tensor::cat(&[w, w], 0),
                Tensor::cat(&[&x, w], 1),
                x.ge(0.0).and_then(|it| it.where_cond(w, w)),
                x.reshape((1, (), rig.width)).and_then(|x| x.conv1d(&w.unsqueeze(2)?, 0, 1, 1, 1)),
                candle_nn::ops::softmax_last_dim(w),
                candle_nn::ops::rms_norm(w, &ones, 1e-5),
                w.i(0).and_then(|row| candle_nn::ops::rms_norm(&x, &row, 1e-5)),
            ]
        };
        let read = |tensor: Tensor| tensor.flatten_all()?.to_dtype(DType::F32)?.to_vec1::<f32>();
        for (index, outcome) in uses(&escaped).into_iter().enumerate() {
            assert!(outcome.and_then(read).is_err(), "use {index}");
        }
        assert!(escaped.zero_set().is_err());
        assert_fails(rig.bridge.import(&escaped), &["F6E2M3"]);

        let row = escaped.i(1)?;
        let again = layers[0]
            .run(|_| uses(&escaped).into_iter().try_for_each(|it| it.map(drop)).and(row.copy()))?;
        assert_same(&again, &rig.saved.tensors["0.weight"].i(1)?);
        drop(layers);
        assert!(read(row).is_err());
    }
    Ok(())
}

#[test]
fn whole_models_take_turns_under_one_budget() -> Result<()> {
    for rig in rigs(4) {
        let parts = [0..3, 3..6, 6..8]
            .map(|layers| Offloaded::new(rig.vb(), |vb| rig.stack(vb, layers)).unwrap());
        let x = rig.input();
        for _ in 0..3 {
            let output =
                parts.iter().try_fold(x.clone(), |x, part| part.run(|layers| through(layers, &x)));
            assert_same(&output?, &through(&rig.plain(), &x)?);
        }
        assert_has_swapped(&rig.bridge);
    }
    Ok(())
}

#[test]
fn a_refusal_an_error_or_a_panic_leaves_every_block_usable() -> Result<()> {
    for rig in rigs(2) {
        let layers = rig.offloaded();
        assert_fails(
            Offloaded::new(rig.vb(), |vb| rig.stack(vb, 0..3)),
            &["2.weight", "must fit the budget"],
        );
        assert_fails(Offloaded::new(rig.vb(), |vb| rig.stack(vb, 7..9)), &["8.weight"]);
        let nested = layers[0].run(|_| layers[1].run(|_| layers[2].run(|_| Ok(()))));
        assert_fails(nested, &["must fit the budget"]);
        let panics = || layers[3].run::<()>(|_| panic!("in a block"));
        assert!(catch_unwind(AssertUnwindSafe(panics)).is_err());
        let x = rig.input();
        assert_same(&through(&layers, &x)?, &through(&rig.plain(), &x)?);
    }
    Ok(())
}

#[test]
fn blocks_nest_share_weights_and_see_through_renaming() -> Result<()> {
    for rig in rigs(3) {
        let vb = rig.vb().rename_f(|name| name.replace("first", "0"));
        let layer = |vb: VarBuilder| linear(rig.width, rig.width, vb);
        let outer = Offloaded::new(vb.clone(), |vb| {
            let inner = |it| Offloaded::new(vb.pp(it), layer);
            let derived = layer(vb.pp("first"))?.weight().t()?.contiguous()?;
            Ok(((1..LAYERS).map(inner).collect::<Result<Vec<_>>>()?, derived))
        })?;
        assert_eq!(outer.byte_len(), rig.saved.checkpoint.byte_len() / LAYERS as u64);
        let tied = Offloaded::new(vb.pp("first"), layer)?;
        let x = rig.input();
        let output = outer.run(|(inner, _)| {
            // The budget has no room for the first layer twice.
            inner[0].run(|_| inner[1].run(|_| tied.forward(&x)))?;
            through(inner, &tied.forward(&x)?.tanh()?)
        });
        assert_same(&output?, &through(&rig.plain(), &x)?);
        assert_same(&outer.get_ref().1, &rig.saved.tensors["0.weight"].t()?);
    }
    Ok(())
}

#[test]
fn a_host_without_room_reads_the_file_again() -> Result<()> {
    for rig in rigs(2) {
        rig.bridge.device().set_host_budget(0).wait().unwrap();
        let layers = rig.offloaded();
        let x = rig.input();
        for _ in 0..3 {
            assert_same(&through(&layers, &x)?, &through(&rig.plain(), &x)?);
        }
        assert_eq!(rig.bridge.device().stats().peak_host, 0);
        assert_has_swapped(&rig.bridge);
    }
    Ok(())
}

#[test]
fn threads_run_one_model_together() -> Result<()> {
    for rig in rigs(4) {
        let layers = rig.offloaded();
        let inputs = [rig.input(), rig.input(), rig.input()];
        let expected = inputs.each_ref().map(|x| through(&rig.plain(), x).unwrap());
        rig.device.synchronize()?;
        std::thread::scope(|scope| {
            for (x, expected) in inputs.iter().zip(&expected) {
                let layers = layers.clone();
                scope.spawn(move || {
                    (0..4).for_each(|_| assert_same(&through(&layers, x).unwrap(), expected))
                });
            }
        });
        assert_has_swapped(&rig.bridge);
    }
    Ok(())
}
