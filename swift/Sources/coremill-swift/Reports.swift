// Results with the keys of Python's `--json`.

import CoreMill

extension JSONValue {
    init(_ text: String?) { self = text.map(Self.string) ?? .null }
    init(_ number: Double?) { self = number.map(Self.number) ?? .null }
    init(_ ids: [Int]) { self = .array(ids.map(Self.integer)) }

    /// An object, with more members before its own.
    func after(_ more: KeyValuePairs<String, JSONValue>) -> JSONValue {
        if case .object(let own) = self { .object(Array(more) + own) } else { self }
    }
}

extension Generation {
    var json: JSONValue {
        [
            "text": .string(text), "tokens": .init(tokens), "stop_reason": .string(stopReason.rawValue),
            "engine": .string(Commands.engine), "prompt_tokens": .integer(promptTokens),
            "prompt_seconds": .number(promptDuration / .seconds(1)),
            "decode_seconds": .number(decodeDuration / .seconds(1)), "cached_tokens": .integer(cachedTokens),
            "tool_calls": [], "reasoning": .init(reasoning), "logprobs": .null, "steps": .integer(steps),
        ]
    }
}

extension OCRPage {
    var json: JSONValue {
        generation.json.after([
            "image_bbox": bounds.json, "markdown": .string(markdown), "blocks": .array(blocks.map(\.json)),
            "table": table?.json ?? .null, "fell_back": .bool(fellBack), "error": .bool(hasError),
        ])
    }
}

extension OCRPage.Box {
    var json: JSONValue { .array([left, top, right, bottom].map(JSONValue.number)) }
}

extension OCRPage.Block {
    var json: JSONValue {
        let corners = [[box.left, box.top], [box.right, box.top], [box.right, box.bottom], [box.left, box.bottom]]
        return [
            "label": .string(label), "raw_label": .string(rawLabel), "bbox": box.json,
            "polygon": .array(corners.map { .array($0.map(JSONValue.number)) }),
            "reading_order": .integer(readingOrder), "confidence": .number(confidence), "html": .string(html),
            "markdown": .string(markdown), "skipped": .bool(isSkipped), "error": .bool(hasError),
            "count": .integer(count),
        ]
    }
}

extension OCRPage.TableGrid {
    var json: JSONValue {
        let listed = cells.map {
            ["row_id": .integer($0.row), "col_id": .integer($0.column), "bbox": $0.box.json] as JSONValue
        }
        return ["rows": .array(rows.map(\.json)), "cols": .array(columns.map(\.json)), "cells": .array(listed)]
    }
}

extension Transcript {
    var json: JSONValue {
        [
            "text": .string(text), "language": .init(language), "stop_reason": .string(stopReason.rawValue),
            "engine": .string(Commands.engine), "segments": .array(segments.map(\.json)), "duration": .number(duration),
            "route": .init(route?.name), "route_probability": .init(route?.probability),
        ]
    }
}

extension Transcript.Segment {
    var json: JSONValue {
        let timed = words?.map {
            ["start": .number($0.start), "end": .number($0.end), "text": .string($0.text)] as JSONValue
        }
        return [
            "start": .number(start), "end": .number(end), "text": .string(text), "language": .init(language),
            "tokens": .init(tokens), "stop_reason": .string(stopReason.rawValue),
            "words": timed.map(JSONValue.array) ?? .null, "temperature": .init(confidence?.temperature),
            "mean_logprob": .init(confidence?.meanLogprob), "compression_ratio": .init(confidence?.compressionRatio),
            "no_speech_probability": .init(confidence?.noSpeechProbability),
        ]
    }
}

extension Utterance {
    var json: JSONValue {
        [
            "text": .string(text), "codes": .init(codes), "tokens": .init(tokens),
            "stop_reason": .string(stopReason.rawValue), "prompt_tokens": .integer(promptTokens),
        ]
    }
}
