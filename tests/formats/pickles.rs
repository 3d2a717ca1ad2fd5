//! Writes what `torch.save` would, without PyTorch. The Python package's tests use the real one.

use tensorferry::DType;

use crate::samples::{Member, zip};

/// The opcodes that push one object.
pub type Object = Vec<u8>;

pub fn int(value: u64) -> Object {
    [&[0x8a, 9][..], &value.to_le_bytes(), &[0]].concat()
}

pub fn text(text: &str) -> Object {
    [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat()
}

pub fn global(name: &str) -> Object {
    let (module, name) = name.rsplit_once('.').unwrap();
    format!("c{module}\n{name}\n").into()
}

pub fn tuple(items: &[Object]) -> Object {
    [b"(", &items.concat()[..], b"t"].concat()
}

pub fn dict(pairs: &[(&str, Object)]) -> Object {
    let pairs = pairs.iter().flat_map(|(key, value)| [text(key), value.clone()].concat());
    [b"}(", &pairs.collect::<Vec<_>>()[..], b"u"].concat()
}

pub fn call(name: &str, arguments: &[Object]) -> Object {
    [global(name), tuple(arguments), b"R".into()].concat()
}

pub fn instance(class: &str, attributes: &[(&str, Object)]) -> Object {
    [global(class), b")\x81".into(), dict(attributes), b"b".into()].concat()
}

#[derive(Default)]
pub struct Saved {
    pub root: Object,
    /// Each with the bytes of an element.
    storages: Vec<(Vec<u8>, u64)>,
}

impl Saved {
    pub fn storage(&mut self, dtype: DType, bytes: &[u8]) -> Object {
        let class = match dtype {
            DType::U8 => "torch.ByteStorage",
            DType::I16 => "torch.ShortStorage",
            DType::F32 => "torch.FloatStorage",
            _ => "torch.ComplexDoubleStorage",
        };
        let width = dtype.bits() / 8;
        let key = text(&self.storages.len().to_string());
        self.storages.push((bytes.into(), width));
        let len = int(bytes.len() as u64 / width);
        [tuple(&[text("storage"), global(class), key, text("cuda:0"), len]), b"Q".into()].concat()
    }

    pub fn tensor(&mut self, member: &Member) -> Object {
        let strides = (1..=member.shape.len()).map(|next| member.shape[next..].iter().product());
        let storage = self.storage(member.dtype, &member.bytes);
        view(&storage, 0, &member.shape, &strides.collect::<Vec<_>>())
    }

    fn pickle(root: &[u8]) -> Vec<u8> {
        [b"\x80\x02", root, b"."].concat()
    }

    pub fn zip(&self, deflate: bool) -> Vec<u8> {
        self.zip_in(b"little", deflate)
    }

    pub fn zip_in(&self, byte_order: &[u8], deflate: bool) -> Vec<u8> {
        let pickle = Self::pickle(&self.root);
        let names: Vec<_> = (0..self.storages.len()).map(|key| format!("m/data/{key}")).collect();
        let mut files = vec![("m/data.pkl", &pickle[..]), ("m/byteorder", byte_order)];
        files.extend(names.iter().zip(&self.storages).map(|(name, it)| (&**name, &it.0[..])));
        zip(&files, deflate)
    }

    pub fn legacy(&self) -> Vec<u8> {
        let keys: Vec<_> = (0..self.storages.len()).map(|key| text(&key.to_string())).collect();
        let magic = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19".into();
        let pickles = [magic, int(1001), dict(&[]), self.root.clone(), tuple(&keys)];
        let mut file = pickles.map(|root| Self::pickle(&root)).concat();
        for (bytes, width) in &self.storages {
            file.extend((bytes.len() as u64 / width).to_le_bytes());
            file.extend(bytes);
        }
        file
    }

    pub fn in_every_form(&self) -> [Vec<u8>; 3] {
        [self.zip(false), self.zip(true), self.legacy()]
    }
}

pub fn view(storage: &Object, offset: u64, shape: &[u64], strides: &[u64]) -> Object {
    let ints = |all: &[u64]| tuple(&all.iter().map(|&it| int(it)).collect::<Vec<_>>());
    let hooks = call("collections.OrderedDict", &[]);
    let arguments = [storage.clone(), int(offset), ints(shape), ints(strides), vec![0x89], hooks];
    call("torch._utils._rebuild_tensor_v2", &arguments)
}

pub fn state_dict(members: &[Member]) -> Saved {
    let mut saved = Saved::default();
    let tensors: Vec<_> = members.iter().map(|it| (&*it.name, saved.tensor(it))).collect();
    Saved { root: dict(&tensors), ..saved }
}
